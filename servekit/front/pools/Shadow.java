package servekit.front.pools;

import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.random.RandomGenerator;

/**
 * Runs copies of a share of a model's answered calls on a new version, and keeps both replies for
 * `deploy`. Copies run one at a time, on cores that nothing else wants, and are dropped if they
 * can't. A shadow stops by itself unless `deploy` keeps renewing it.
 */
public final class Shadow {
    static final int BACKLOG = 8;
    private static final int MOST_REPLY_BYTES = 1 << 20;
    private static final int MOST_KEPT_BYTES = 8 << 20; // between two renewals

    /** deploy/shadow.py reads the fields of these two. */
    public static final class Pair {
        final String live;
        String candidate;
        int status;

        private Pair(String live) {
            this.live = live;
        }
    }

    public static final class Report {
        final List<Pair> pairs = new ArrayList<>();
        int dropped;
        private transient int bytes;
    }

    private record Copy(Call call, Pair pair) {}

    private final Pool candidate;
    private final double share;
    private final RandomGenerator random;
    private final long allowance; // for the bodies that wait
    private final Deque<Copy> waiting = new ArrayDeque<>();
    private Copy running;
    private Report report = new Report();
    private double endsAt;

    Shadow(Pool candidate, double share, RandomGenerator random, long allowance) {
        this.candidate = candidate;
        this.share = share;
        this.random = random;
        this.allowance = allowance;
    }

    boolean isFor(Pool otherCandidate, double otherShare) {
        return candidate == otherCandidate && share == otherShare;
    }

    boolean hasEnded(double now) {
        return now > endsAt;
    }

    /** Extends the lease, and returns what has happened since the last renewal. */
    Report renew(double now) {
        endsAt = now + Canary.LEASE_SECONDS;
        Report latest = report;
        report = new Report();
        return latest;
    }

    /** Takes a call that the live version has answered. */
    void offer(Call call, byte[] reply) {
        if (random.nextDouble() >= share) {
            return;
        }
        long bodies = call.bodyCost + waiting.stream().mapToLong(each -> each.call.bodyCost).sum();
        boolean fits = call.reservation == null && bodies <= allowance && waiting.size() < BACKLOG;
        if (!fits || reply.length > MOST_REPLY_BYTES || report.bytes > MOST_KEPT_BYTES) {
            report.dropped++;
            return;
        }
        Call copy = call.copy();
        copy.shadow = this;
        waiting.add(new Copy(copy, new Pair(new String(reply, StandardCharsets.UTF_8))));
    }

    /** Called when the cores have room. */
    void runNext() {
        if (running == null && !waiting.isEmpty()) {
            running = waiting.remove();
            candidate.admit(running.call);
        }
    }

    /** Takes the new version's reply to the running copy, or null if it was never run. */
    void answered(int status, byte[] reply) {
        if (reply == null || reply.length > MOST_REPLY_BYTES) {
            report.dropped++;
        } else {
            running.pair.status = status;
            running.pair.candidate = new String(reply, StandardCharsets.UTF_8);
            report.pairs.add(running.pair);
            report.bytes += reply.length + running.pair.live.length();
        }
        running = null;
    }
}
