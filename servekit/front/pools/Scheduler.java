package servekit.front.pools;

import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.WeakHashMap;
import java.util.function.DoubleConsumer;

/**
 * Decides whose batch runs next, over all models: the one that has had the least of the cores
 * lately, for its priority. It keeps the busy workers to about the number of cores.
 * The planner's simulator runs this class too, so it uses nothing of the front but Clock.
 */
public final class Scheduler<M extends Scheduler.Model> {
    private static final double MEMORY_SECONDS = 2; // past use fades by 1/e in this time
    private static final double LONG_BATCH_SECONDS = 1;
    private static final double SHORTEST_DELAY = 0.001;

    public interface Model {
        int queued();

        double nextBatchDue();

        boolean hasIdleWorker();

        double weight();

        int threads();

        void runNextBatch();
    }

    public record Batch(Model model, double since) {}

    private record Use(double coreSeconds, double at) {}

    private final int cores;
    private final Clock clock;
    private final DoubleConsumer alarm; // asks for one dispatch at this time, if it is finite
    private final Set<M> waiting = new LinkedHashSet<>();
    private final List<Batch> running = new ArrayList<>();
    private final Map<Model, Use> uses = new WeakHashMap<>();

    public Scheduler(int cores, Clock clock, DoubleConsumer alarm) {
        this.cores = cores;
        this.clock = clock;
        this.alarm = alarm;
    }

    /**
     * A batch is due at once if it is full, and else once its first request has waited.
     * The shortest delay that TorchServe takes means no wait.
     */
    public static double due(double firstArrival, int queued, int batchSize, double delaySeconds) {
        return queued >= batchSize || delaySeconds <= SHORTEST_DELAY ? 0 : firstArrival + delaySeconds;
    }

    public void offer(M model) {
        if (model.queued() > 0) {
            waiting.add(model);
        }
        dispatch();
    }

    public List<M> waiting() {
        return List.copyOf(waiting);
    }

    public Batch began(M model) {
        Batch batch = new Batch(model, clock.now());
        running.add(batch);
        return batch;
    }

    public void ended(Batch batch) {
        if (running.removeIf(each -> each == batch)) {
            double now = clock.now();
            uses.put(batch.model, new Use(pastUse(batch.model, now) + use(batch, now), now));
        }
    }

    public boolean hasFreeCore() {
        return freeCores() > 0;
    }

    /** Whether work that nobody waits for would leave a core for the next request. */
    public boolean hasRoomToSpare() {
        return waiting.stream().allMatch(model -> model.queued() == 0) && freeCores() >= Math.min(2, cores);
    }

    public int freeCores() {
        int busy = 0;
        for (Batch batch : running) {
            busy += batch.model.threads();
        }
        return Math.max(0, cores - busy);
    }

    public void dispatch() {
        while (true) {
            waiting.removeIf(model -> model.queued() == 0);
            double now = clock.now();
            double nextDue = Double.POSITIVE_INFINITY;
            M next = null;
            double least = Double.POSITIVE_INFINITY;
            for (M model : waiting) {
                if (!model.hasIdleWorker()) {
                    continue;
                }
                if (model.nextBatchDue() > now) {
                    nextDue = Math.min(nextDue, model.nextBatchDue());
                    continue;
                }
                double share = share(model, now);
                if (share < least && mayRun(model, share, now)) {
                    next = model;
                    least = share;
                }
            }
            if (next == null) {
                alarm.accept(nextDue);
                return;
            }
            next.runNextBatch();
        }
    }

    private boolean mayRun(Model model, double share, double now) {
        int own = 0;
        int fresh = 0;
        for (Batch batch : running) {
            own += batch.model == model ? 1 : 0;
            fresh += now - batch.since < LONG_BATCH_SECONDS ? 1 : 0;
        }
        // A model that is alone may use all the workers that it was given.
        if (own == running.size() || hasFreeCore()) {
            return true;
        }
        // A quiet model shares a core with a busy one, rather than wait for the end of its batch.
        return own == 0
                && fresh < 2 * cores
                && running.stream().anyMatch(batch -> 2 * share < share(batch.model, now));
    }

    private double share(Model model, double now) {
        double used = pastUse(model, now);
        for (Batch batch : running) {
            used += batch.model == model ? use(batch, now) : 0;
        }
        return used / model.weight();
    }

    private double pastUse(Model model, double now) {
        Use past = uses.get(model);
        return past == null ? 0 : past.coreSeconds * Math.exp((past.at - now) / MEMORY_SECONDS);
    }

    private static double use(Batch batch, double now) {
        return (now - batch.since) * batch.model.threads();
    }
}
