package servekit.front.pools;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.random.RandomGenerator;

/**
 * Gives a random share of a model's batches to a new version, and notes how both versions did.
 * Whole batches are drawn from the one queue, so both see the same load and batch sizes.
 * A canary stops by itself unless `deploy` keeps renewing it.
 */
public final class Canary {
    static final double LEASE_SECONDS = 5;

    /** The requests of one batch that named no version. deploy/sequential.py reads the fields. */
    public static final class Trial {
        final boolean isNew;
        final int requests;
        int failed;
        double seconds; // in a worker
        private transient int answered;

        private Trial(boolean isNew, int requests) {
            this.isNew = isNew;
            this.requests = requests;
        }

        void count(boolean hasFailed, double inWorker) {
            answered++;
            failed += hasFailed ? 1 : 0;
            seconds = Math.max(seconds, inWorker);
        }
    }

    final Pool candidate;

    private final double share;
    private final RandomGenerator random;
    private final Deque<Trial> trials = new ArrayDeque<>();
    private double endsAt;

    Canary(Pool candidate, double share, RandomGenerator random) {
        this.candidate = candidate;
        this.share = share;
        this.random = random;
    }

    /** A killed deploy leaves a canary, with trials that the next deploy must not count. */
    boolean isRunning(Pool otherCandidate, double otherShare, double now) {
        return candidate == otherCandidate && share == otherShare && now <= endsAt;
    }

    /** Extends the lease, and returns the trials that have finished since the last renewal. */
    List<Trial> renew(double now) {
        endsAt = now + LEASE_SECONDS;
        // In the order of their starts, so that a trial that hangs is not overlooked.
        List<Trial> finished = new ArrayList<>();
        while (!trials.isEmpty() && trials.peek().answered == trials.peek().requests) {
            finished.add(trials.remove());
        }
        return finished;
    }

    /** Starts a trial for a batch of the live version. Returns the calls for the new version. */
    List<Call> draw(List<Call> batch, double now) {
        List<Call> calls = batch.stream().filter(c -> c.isForAnyVersion() && !c.runsAlone()).toList();
        // A new version that falls behind gets nothing more, so few clients wait for it.
        if (calls.isEmpty() || now > endsAt || candidate.limit() == 0 || candidate.queued() > 0) {
            return List.of();
        }
        Trial trial = new Trial(random.nextDouble() < share, calls.size());
        trials.add(trial);
        calls.forEach(call -> call.trial = trial);
        return trial.isNew ? calls : List.of();
    }
}
