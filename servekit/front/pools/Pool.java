package servekit.front.pools;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Consumer;
import java.util.random.RandomGenerator;
import servekit.front.pools.Refusal.Reason;

/** One model version's queue and workers. Only the fleet's thread changes a pool. */
public final class Pool implements Scheduler.Model {
    /** The times are in seconds. */
    public record Settings(
            String name,
            String version,
            int batchSize,
            double batchDelay,
            int queueSize,
            int startupTimeout,
            int responseTimeout,
            int quarantineSeconds) {}

    public interface Worker {
        /** Whether the worker has loaded its model, and is not ending. */
        boolean isReady();

        boolean isBusy();

        boolean isEnding();

        /** The worker reports back with `finish` or `recover`. */
        void run(List<Call> calls, Scheduler.Batch batch);
    }

    public interface Metrics {
        void replied(int status, double seconds);

        void refused(Reason reason);

        void waited(double seconds);
    }

    /** Hears of each change. An urgent one, such as a request for a sleeping model, can't wait. */
    public interface Listener {
        void changed(Pool pool, boolean isUrgent);
    }

    public final Settings settings;
    public final Metrics metrics;
    public final InFlight inFlight = new InFlight();
    public final List<Worker> workers = new CopyOnWriteArrayList<>();

    private final Clock clock;
    private final Scheduler<Pool> scheduler;
    private final Reservations reservations;
    private final Listener listener;
    private final CallQueue queue;
    private final List<Call> awaitingMemory = new ArrayList<>();
    private final Map<Worker, Call> paused = new HashMap<>(); // and in the queue
    private final Quarantine quarantine;
    private final List<Consumer<Boolean>> awaitingScale = new ArrayList<>();
    private volatile ScalingCommands commands = new ScalingCommands();
    private int limit = -1; // TorchServe's minWorkers
    private boolean isScaled;
    private double lastUsed;
    private double lastProgress;
    private int failedLoads; // in a row
    private String loadError;
    private Canary canary; // null unless a deploy is trying another version
    private Shadow shadow; // the same

    public Pool(
            Settings settings,
            Metrics metrics,
            Clock clock,
            Scheduler<Pool> scheduler,
            Reservations reservations,
            Listener listener) {
        this.settings = settings;
        this.metrics = metrics;
        this.clock = clock;
        this.scheduler = scheduler;
        this.reservations = reservations;
        this.listener = listener;
        queue = new CallQueue(settings.batchSize, settings.batchDelay, reservations.allowance);
        quarantine = new Quarantine(settings.quarantineSeconds);
    }

    public static Refusal noWorkers(String name) {
        return Reason.NO_WORKERS.because(
                "Model %s has no workers: the management API scaled it to 0, or is removing it.",
                name);
    }

    public void admit(Call call) {
        Refusal refusal = limit() == 0 ? noWorkers(settings.name) : obstacle(call);
        if (refusal == null && isFull()) {
            dropBarred();
        }
        if (refusal == null && isFull()) {
            refusal = Reason.QUEUE_FULL.because(
                    "Model %s is overloaded: its queue of %d requests is full. Retry later.",
                    settings.name, settings.queueSize);
        }
        if (refusal != null) {
            refuse(call, refusal);
        } else if (call.bodyCost > reservations.allowance) {
            defer(call, reservations.allowance, 0);
        } else {
            enqueue(List.of(call));
        }
    }

    /**
     * Sets a call aside until the server has the bytes that its handler needs, and then runs it
     * alone. Meanwhile the call holds no worker, so smaller ones pass it.
     */
    public void defer(Call call, long needed, long wanted) {
        release(call);
        call.pausedOn = null;
        awaitingMemory.add(call);
        long body = call.bodyCost;
        call.reservation = reservations.ask(this, body + needed, body + wanted, refusal -> {
            awaitingMemory.remove(call);
            if (refusal == null) {
                enqueue(List.of(call));
            } else {
                refuse(call, refusal);
                changed(false);
            }
        });
    }

    /**
     * Puts a long call, such as a video, behind the calls that have arrived while it ran. Its
     * worker keeps its state, and begins no other long call meanwhile.
     */
    public void pause(Call call, Worker worker) {
        call.pausedOn = worker;
        paused.put(worker, call);
        queue.add(call);
    }

    public boolean hasPaused(Worker worker) {
        return paused.containsKey(worker);
    }

    /** Lets another worker begin again the call that a dead worker had paused. */
    public void forget(Worker worker) {
        Call call = paused.remove(worker);
        if (call != null) {
            call.pausedOn = null;
        }
    }

    /** The bytes that the handler may take for the batch that begins with this call. */
    public long allowanceOf(Call call) {
        return call.reservation == null ? reservations.allowance : call.reservation.granted - call.bodyCost;
    }

    /** Frees the memory that was reserved for a call. */
    public void release(Call call) {
        reservations.release(call.reservation);
    }

    /** Answers the waiting calls that will never run. */
    public void sweep() {
        dropBarred();
        changed(false);
    }

    /**
     * Sets the most workers. `whenDone`, unless it is null, hears whether they loaded, or for a
     * limit of 0 that the last call has been answered.
     */
    public void scale(int workers, Consumer<Boolean> whenDone) {
        isScaled = limit >= 0;
        limit = workers;
        if (whenDone != null) {
            awaitingScale.add(whenDone);
        }
        changed(whenDone != null);
    }

    public void follow(ScalingCommands latest) {
        commands = latest;
        sweep();
    }

    /** Starts or renews a canary, or ends it for a share of 0. Returns its latest trials. */
    public List<Canary.Trial> setCanary(Pool candidate, double share, RandomGenerator random) {
        if (share <= 0 || candidate == this) {
            canary = null;
            return List.of();
        }
        if (canary == null || !canary.isRunning(candidate, share, clock.now())) {
            canary = new Canary(candidate, share, random);
        }
        return canary.renew(clock.now());
    }

    /** Starts or renews a shadow, or ends it for a share of 0. Returns its latest replies. */
    public Shadow.Report setShadow(Pool candidate, double share, RandomGenerator random) {
        if (share <= 0 || candidate == this) {
            shadow = null;
            return new Shadow.Report();
        }
        if (runningShadow() == null || !shadow.isFor(candidate, share)) {
            shadow = new Shadow(candidate, share, random, reservations.allowance);
        }
        Shadow.Report report = shadow.renew(clock.now());
        runShadow();
        return report;
    }

    /** Called with each whole reply of a worker. A shadow compares those that are JSON. */
    public void replied(Call call, int status, byte[] body, boolean isJson) {
        if (call.isCopy()) {
            call.shadow.answered(status, body);
        } else if (status == 200 && isJson && call.isForAnyVersion() && runningShadow() != null) {
            shadow.offer(call, body);
        }
    }

    private Shadow runningShadow() {
        shadow = shadow == null || shadow.hasEnded(clock.now()) ? null : shadow;
        return shadow;
    }

    private void runShadow() {
        if (runningShadow() != null && scheduler.hasRoomToSpare()) {
            shadow.runNext();
        }
    }

    public void loaded() {
        failedLoads = 0;
        changed(true);
    }

    public void failedToLoad(String cause) {
        failedLoads++;
        loadError = cause;
    }

    /** Called when a worker has answered its whole batch. */
    public void finish(Scheduler.Batch batch) {
        lastUsed = clock.now();
        scheduler.ended(batch);
        changed(false);
        runShadow();
    }

    /**
     * Settles the unanswered calls of a worker that died. Blames a request that hung a worker, or
     * crashed one while running alone, and runs each of the others again, alone.
     */
    public void recover(List<Call> calls, Scheduler.Batch batch, String cause, boolean isTimeout) {
        scheduler.ended(batch);
        for (int index = calls.size() - 1; index >= 0; index--) {
            Call call = calls.get(index);
            call.pausedOn = null;
            if (isTimeout && calls.size() == 1) {
                quarantine.add(call, clock.now());
                refuse(call, Reason.TIMEOUT.because(
                        "The worker did not answer this request within the model's"
                                + " responseTimeout of %d s, and was restarted.",
                        settings.responseTimeout));
            } else if (call.isRerun || call.isStreaming) {
                quarantine.add(call, clock.now());
                refuse(call, Reason.CRASH.because(
                        "The worker crashed while it ran this request alone (%s). See"
                                + " `servekit logs`.",
                        cause));
            } else {
                queue.addRerun(call);
            }
        }
    }

    /** Call this after any change to the workers. */
    public void changed(boolean isUrgent) {
        if (!awaitingScale.isEmpty()) {
            settleScaling();
        }
        listener.changed(this, isUrgent);
        scheduler.offer(this);
    }

    public ScalingCommands commands() {
        return commands;
    }

    public int limit() {
        return Math.max(0, limit);
    }

    /** Whether the management API has changed the limit that the model began with. */
    public boolean isScaled() {
        return isScaled;
    }

    public boolean isAwaited() {
        return !awaitingScale.isEmpty();
    }

    public double lastUsed() {
        return lastUsed;
    }

    /** When the first call in the queue arrived, or null if there is none. */
    public Double waitingSince() {
        return queue.waitingSince();
    }

    public int failedLoads() {
        return failedLoads;
    }

    public String loadError() {
        return loadError;
    }

    @Override
    public int queued() {
        return queue.size();
    }

    @Override
    public double nextBatchDue() {
        return queue.due();
    }

    @Override
    public boolean hasIdleWorker() {
        return idleWorker() != null;
    }

    @Override
    public double weight() {
        return commands.weight;
    }

    @Override
    public int threads() {
        return commands.threads;
    }

    @Override
    public void runNextBatch() {
        Worker worker = idleWorker();
        List<Call> calls = queue.takeBatch(call -> suits(worker, call), this::dropIfBarred);
        lastProgress = calls.isEmpty() ? lastProgress : clock.now();
        if (calls.contains(paused.get(worker))) {
            paused.remove(worker);
            worker.run(calls, begin(calls));
            return;
        }
        List<Call> diverted = canary == null ? List.of() : canary.draw(calls, clock.now());
        calls.removeAll(diverted);
        if (!calls.isEmpty()) {
            calls.forEach(call -> metrics.waited(lastProgress - call.arrived));
            worker.run(calls, begin(calls));
        }
        if (!diverted.isEmpty()) { // last, since it may give this pool's idle worker another batch
            diverted.forEach(call -> call.movedTo(canary.candidate));
            canary.candidate.enqueue(diverted);
        }
    }

    /** No request waits for a core that runs a shadow's copy. */
    private Scheduler.Batch begin(List<Call> calls) {
        Scheduler.Batch batch = scheduler.began(this);
        if (calls.stream().allMatch(Call::isCopy)) {
            scheduler.ended(batch);
        }
        return batch;
    }

    private void enqueue(List<Call> calls) {
        lastUsed = clock.now();
        calls.forEach(queue::add);
        listener.changed(this, workers.stream().allMatch(Worker::isEnding));
        scheduler.offer(this);
    }

    private Worker idleWorker() {
        // Always the first, so that the last ones fall idle and can be given back.
        return workers.stream()
                .filter(worker -> !worker.isBusy() && (worker.isReady() || hasPaused(worker)))
                .filter(worker -> queue.has(call -> suits(worker, call)))
                .findFirst()
                .orElse(null);
    }

    private boolean suits(Worker worker, Call call) {
        if (call.pausedOn != null) {
            return call.pausedOn == worker && hasPaused(worker);
        }
        return worker.isReady() && (call.reservation == null || !hasPaused(worker));
    }

    private void settleScaling() {
        long ready = workers.stream().filter(Worker::isReady).count();
        boolean isAtTarget = ready > 0 && ready == (isScaled ? limit : commands.target);
        boolean hasFailed = commands.failure != null || failedLoads > 0;
        boolean isDrained = workers.isEmpty() && queue.size() == 0 && awaitingMemory.isEmpty();
        if (limit == 0 ? isDrained : hasFailed || isAtTarget) {
            awaitingScale.forEach(each -> each.accept(limit == 0 || !hasFailed));
            awaitingScale.clear();
        }
    }

    private boolean isFull() {
        return queue.size() + awaitingMemory.size() >= settings.queueSize;
    }

    private void dropBarred() {
        queue.removeIf(this::dropIfBarred);
        awaitingMemory.removeIf(this::dropIfBarred);
    }

    private boolean dropIfBarred(Call call) {
        Refusal refusal = call.pausedOn == null ? obstacle(call) : null;
        if (refusal != null) {
            refuse(call, refusal);
        }
        return refusal != null;
    }

    private Refusal obstacle(Call call) {
        if (commands.failure != null) {
            return Reason.UNAVAILABLE.because("%s", commands.failure);
        }
        // A batch's and a load's timeouts cover all but a supervisor that never starts a worker.
        int patience = 2 * (settings.startupTimeout + settings.responseTimeout);
        double now = clock.now();
        if (now - Math.max(call.arrived, lastProgress) > patience) {
            return Reason.UNAVAILABLE.because(
                    "Model %s got no worker in %d s. See `servekit logs`.", settings.name, patience);
        }
        Refusal abandonment = call.abandonment(now);
        return abandonment != null ? abandonment : quarantine.check(call, now);
    }

    private void refuse(Call call, Refusal refusal) {
        release(call);
        if (call.isCopy()) {
            boolean isItsFault = refusal.reason.status != 503 || refusal.reason == Reason.UNAVAILABLE;
            call.shadow.answered(
                    refusal.reason.status, isItsFault ? refusal.getMessage().getBytes(StandardCharsets.UTF_8) : null);
            return;
        }
        metrics.refused(refusal.reason);
        call.noteOutcome(refusal.reason != Reason.DISCONNECTED, 0);
        call.send(refusal);
    }
}
