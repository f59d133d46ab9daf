package servekit;

import com.google.gson.JsonElement;
import java.io.File;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import org.pytorch.serve.wlm.Model;
import servekit.Refusal.Reason;

/** One model version's queue and workers. Only the fleet's thread changes it. */
final class Pool implements Scheduler.Model {
    /** What the supervisor has decided about a model: see messages.py. */
    static final class Orders {
        int target;
        String failure;
        boolean isChecked;
        double weight = 1;
        int threads = 1;
        Map<String, String> environment = Map.of();
    }

    final String id;
    final Model model;
    final boolean isAtStart;
    final boolean isManaged; // else TorchServe runs its queue and workers
    final boolean isOurs; // built by servekit
    final CallQueue queue;
    final Figures figures;
    final InFlight inFlight = new InFlight();
    final List<Worker> workers = new CopyOnWriteArrayList<>();
    /** Management calls that wait for the worker count that they asked for. */
    final List<CompletableFuture<Integer>> scalings = new ArrayList<>();

    volatile Orders orders = new Orders();
    int limit; // TorchServe's minWorkers
    boolean isScaled; // the management API has changed the limit
    double lastUsed;
    Canary canary; // null unless a deploy is trying another version
    int failedLoads; // in a row
    String loadError;
    JsonElement description; // from a worker, until the supervisor has it

    private final Quarantine quarantine = new Quarantine();
    private double lastProgress;

    Pool(String id, Model model, boolean isAtStart, boolean isManaged) {
        this.id = id;
        this.model = model;
        this.isAtStart = isAtStart;
        this.isManaged = isManaged;
        isOurs = new File(model.getModelDir(), "servekit.json").isFile();
        queue = new CallQueue(model);
        figures = new Figures(model);
    }

    static Refusal noWorkers(String name) {
        return Reason.NO_WORKERS.because(
                "Model %s has no workers: the management API scaled it to 0, or is removing it.",
                name);
    }

    /** A sleeping model can answer, since a request wakes it. */
    boolean canAnswer() {
        if (!isManaged) {
            return Fleet.workersOf(model).stream().anyMatch(Reports::isLoaded);
        }
        return model.getMinWorkers() > 0 && orders.isChecked && orders.failure == null;
    }

    void admit(Call call) {
        Refusal refusal = limit == 0 ? noWorkers(model.getModelName()) : obstacle(call);
        if (refusal == null && queue.size() >= queue.capacity) {
            sweep();
        }
        if (refusal == null && queue.size() >= queue.capacity) {
            refusal = Reason.QUEUE_FULL.because(
                    "Model %s is overloaded: its queue of %d requests is full. Retry later.",
                    model.getModelName(), queue.capacity);
        }
        if (refusal != null) {
            refuse(call, refusal);
            return;
        }
        lastUsed = call.arrived;
        queue.add(call);
        Supervisor.tell(this, workers.stream().allMatch(Worker::isEnding));
        Fleet.scheduler.offer(this);
    }

    /** Takes a batch that a canary has drawn from another version's queue. */
    void adopt(List<Call> calls) {
        lastUsed = Clock.now();
        for (Call call : calls) {
            call.moveTo(this);
            queue.add(call);
        }
        sweep();
        Supervisor.tell(this, workers.stream().allMatch(Worker::isEnding));
        Fleet.scheduler.offer(this);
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
        return orders.weight;
    }

    @Override
    public int threads() {
        return orders.threads;
    }

    private Worker idleWorker() {
        // Always the first, so that the last ones fall idle and can be given back.
        return workers.stream().filter(Worker::isIdle).findFirst().orElse(null);
    }

    @Override
    public void runNextBatch() {
        List<Call> batch = queue.takeBatch(this::dropIfBarred);
        lastProgress = batch.isEmpty() ? lastProgress : Clock.now();
        Runnable handOver = canary == null ? () -> {} : canary.divert(batch);
        if (!batch.isEmpty()) {
            batch.forEach(call -> figures.waited(lastProgress - call.arrived));
            idleWorker().run(batch);
        }
        handOver.run(); // last, since it may give this pool's idle worker another batch
    }

    /** Answers the waiting calls that will never run. */
    void sweep() {
        queue.removeIf(this::dropIfBarred);
    }

    /** Settles the calls of a worker that died. One that was alone twice, or hung, is to blame. */
    void recover(List<Call> batch, String cause, boolean isTimeout) {
        for (int index = batch.size() - 1; index >= 0; index--) {
            Call call = batch.get(index);
            if (isTimeout && batch.size() == 1) {
                quarantine.add(call);
                refuse(call, Reason.TIMEOUT.because(
                        "The worker did not answer this request within the model's"
                                + " responseTimeout of %d s, and was restarted.",
                        model.getResponseTimeout()));
            } else if (call.isRerun || call.isStreaming) {
                quarantine.add(call);
                refuse(call, Reason.CRASH.because(
                        "The worker crashed while it ran this request alone (%s). See"
                                + " `servekit logs`.",
                        cause));
            } else {
                queue.addRerun(call);
            }
        }
    }

    void refuse(Call call, Refusal refusal) {
        figures.refused(refusal.reason);
        call.refuse(refusal);
    }

    /** Called after any change to the workers, the limit or the orders. */
    void changed(boolean isUrgent) {
        long ready = workers.stream().filter(Worker::isReady).count();
        boolean hasFailed = orders.failure != null || failedLoads > 0;
        if (limit == 0 ? workers.isEmpty() && queue.size() == 0 : hasFailed || isAtTarget(ready)) {
            scalings.forEach(each -> each.complete(limit > 0 && hasFailed ? 500 : 200));
            scalings.clear();
        }
        Supervisor.tell(this, isUrgent);
        Fleet.scheduler.offer(this);
    }

    private boolean isAtTarget(long ready) {
        return ready > 0 && ready == (isScaled ? limit : orders.target);
    }

    private boolean dropIfBarred(Call call) {
        Refusal refusal = obstacle(call);
        if (refusal != null) {
            refuse(call, refusal);
        }
        return refusal != null;
    }

    private Refusal obstacle(Call call) {
        if (orders.failure != null) {
            return Reason.UNAVAILABLE.because("%s", orders.failure);
        }
        // A batch's and a load's timeouts cover all but a supervisor that never starts a worker.
        int patience = 2 * (model.getStartupTimeout() + model.getResponseTimeout());
        if (Clock.now() - Math.max(call.arrived, lastProgress) > patience) {
            return Reason.UNAVAILABLE.because(
                    "Model %s got no worker in %d s. See `servekit logs`.",
                    model.getModelName(), patience);
        }
        Refusal abandonment = call.abandonment();
        return abandonment != null ? abandonment : quarantine.check(call);
    }
}
