package servekit;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;
import org.pytorch.serve.util.messages.WorkerCommands;

/**
 * Gives a random share of a model's batches to a new version, and notes how both versions did.
 * Whole batches are drawn from the one queue, so both see the same load and batch sizes.
 * It stops by itself unless `deploy` keeps renewing it. Only the fleet's thread uses it.
 */
final class Canary {
    private static final double LEASE_SECONDS = 5;

    /** The requests of one batch that named no version. */
    static final class Trial {
        private final boolean isNew;
        private final int size;
        private int answered;
        private int failed;
        private double seconds; // in a worker

        private Trial(boolean isNew, int size) {
            this.isNew = isNew;
            this.size = size;
        }

        void count(boolean hasFailed, double inWorker) {
            answered++;
            failed += hasFailed ? 1 : 0;
            seconds = Math.max(seconds, inWorker);
        }
    }

    private final Pool candidate;
    private final double share;
    private final Deque<Trial> trials = new ArrayDeque<>();
    private double endsAt;

    private Canary(Pool candidate, double share) {
        this.candidate = candidate;
        this.share = share;
    }

    /** Starts or renews a canary, or ends it for a share of 0. Returns the trials since last time. */
    static List<Map<String, Object>> set(Pool live, Pool candidate, double share) {
        if (share <= 0) {
            live.canary = null;
            return List.of();
        }
        Canary old = live.canary; // a killed deploy leaves one, with trials that nobody has taken
        if (old == null || old.candidate != candidate || old.share != share || Clock.now() > old.endsAt) {
            live.canary = new Canary(candidate, share);
        }
        live.canary.endsAt = Clock.now() + LEASE_SECONDS;
        return live.canary.takeFinished();
    }

    /** Removes from the live version's batch the calls that the new one gets. Returns their delivery. */
    Runnable divert(List<Call> batch) {
        List<Call> calls = batch.stream().filter(Canary::isForAnyVersion).toList();
        // A new version that falls behind gets nothing more, so few clients wait for it.
        if (calls.isEmpty() || Clock.now() > endsAt || candidate.limit == 0 || candidate.queued() > 0) {
            return () -> {};
        }
        Trial trial = new Trial(ThreadLocalRandom.current().nextDouble() < share, calls.size());
        trials.add(trial);
        calls.forEach(call -> call.trial = trial);
        if (!trial.isNew) {
            return () -> {};
        }
        batch.removeAll(calls);
        return () -> candidate.adopt(calls);
    }

    private static boolean isForAnyVersion(Call call) {
        String version = call.job.getModelVersion();
        boolean isPrediction = call.job.getCmd() == WorkerCommands.PREDICT;
        return isPrediction && !call.isRerun && (version == null || version.isEmpty());
    }

    /** In the order of their starts, so that a trial that hangs is not overlooked. */
    private List<Map<String, Object>> takeFinished() {
        List<Map<String, Object>> finished = new ArrayList<>();
        while (!trials.isEmpty() && trials.peek().answered == trials.peek().size) {
            Trial each = trials.remove();
            finished.add(Map.of(
                    "isNew", each.isNew,
                    "requests", each.size,
                    "failed", each.failed,
                    "seconds", each.seconds));
        }
        return finished;
    }
}
