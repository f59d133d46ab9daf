package servekit.front.torchserve;

import io.netty.channel.EventLoopGroup;
import java.lang.reflect.Field;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingDeque;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BiConsumer;
import java.util.function.Consumer;
import org.pytorch.serve.archive.model.Manifest;
import org.pytorch.serve.archive.model.ModelVersionNotFoundException;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionName;
import org.pytorch.serve.wlm.WorkLoadManager;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;
import servekit.front.metrics.ModelMetrics;
import servekit.front.pools.Clock;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal;
import servekit.front.pools.Refusal.Reason;
import servekit.front.workers.FleetThread;
import servekit.front.workers.JobCall;
import servekit.front.workers.ModelVersion;
import servekit.front.workers.Workers;

/**
 * The adapter to TorchServe's registry of models. It stands in for TorchServe's manager of workers,
 * and gives each registered model a pool.
 */
public class Registry extends WorkLoadManager {
    private static final int QUARANTINE_SECONDS = Integer.getInteger("servekit.quarantineSeconds", 60);

    public final Workers workers;
    /** For TorchServe's code, which may wait for the fleet's thread or for a process. */
    public final Executor blocking =
            Executors.newCachedThreadPool(task -> FleetThread.daemon("torchserve", task));

    // A Model is one registration. Its name and version may be registered again while it drains.
    private final Map<Model, ModelVersion> byModel = new ConcurrentHashMap<>();
    private final Map<String, ModelVersion> byId = new ConcurrentHashMap<>();
    private final AtomicInteger count = new AtomicInteger();
    private BiConsumer<ModelVersion, Boolean> listener;

    public Registry(ConfigManager config, EventLoopGroup backend, Workers workers) {
        super(config, backend);
        this.workers = workers;
    }

    /** The listener hears, on the fleet's thread, of each change and whether it is urgent. */
    public void onChange(BiConsumer<ModelVersion, Boolean> changeListener) {
        listener = changeListener;
    }

    /** Includes the versions that are being removed. */
    public Collection<ModelVersion> versions() {
        return byId.values();
    }

    public Optional<ModelVersion> withId(String id) {
        return Optional.ofNullable(byId.get(id));
    }

    /** A null version is the default. Returns null for a model that has never had workers. */
    public ModelVersion find(String name, String version) {
        return byModel.get(registered(name, version));
    }

    public boolean isDefault(ModelVersion version) {
        return isRegisteredAs(version.model, null);
    }

    public boolean isRegistered(ModelVersion version) {
        return isRegisteredAs(version.model, version.model.getVersion());
    }

    /** A sleeping model can answer, since a request wakes it. */
    public boolean canAnswer(ModelVersion version) {
        if (!version.isManaged) {
            return workersOf(version).stream().anyMatch(Registry::isLoaded);
        }
        var commands = version.pool.commands();
        return version.model.getMinWorkers() > 0 && commands.isChecked && commands.failure == null;
    }

    /** Loads an entry of the JVM's store as if it had been there at the start. */
    public void load(String entry, int defaultWorkers) throws Exception {
        ModelManager manager = ModelManager.getInstance();
        var archive = manager.registerModel(entry, entry);
        var config = archive.getModelConfig();
        int count = config != null && config.getMinWorkers() > 0 ? config.getMinWorkers() : defaultWorkers;
        manager.updateModel(archive.getModelName(), archive.getModelVersion(), count, count, true, false);
    }

    public List<WorkerThread> workersOf(ModelVersion version) {
        return version.isManaged
                ? version.pool.workers.stream().map(WorkerThread.class::cast).toList()
                : super.getWorkers(version.model.getModelVersionName());
    }

    public static boolean isLoaded(WorkerThread worker) {
        return worker.getState() == WorkerState.WORKER_MODEL_LOADED;
    }

    /** TorchServe calls this to load, scale and remove a model, and may wait for the result. */
    @Override
    public CompletableFuture<Integer> modelChanged(Model model, boolean isStartup, boolean isEnd) {
        String handler = model.getModelArchive().getHandler();
        if (!byModel.containsKey(model) && !Stores.admit(model.getModelUrl(), handler)) {
            // gRPC's registrations come only this way. The model never gets a worker.
            return CompletableFuture.completedFuture(model.getMinWorkers() == 0 ? 200 : 403);
        }
        ModelVersion version = byModel.computeIfAbsent(model, each -> add(each, isStartup));
        int limit = model.getMinWorkers();
        CompletableFuture<Integer> done =
                version.isManaged ? new CompletableFuture<>() : super.modelChanged(model, isStartup, isEnd);
        if (isEnd) { // the workers end with the JVM
            return version.isManaged ? CompletableFuture.completedFuture(200) : done;
        }
        // Whoever completes the future runs TorchServe's next step. After a failed load, that step
        // removes the model and waits for the fleet's thread.
        Consumer<Boolean> whenDone = isWell -> done.completeAsync(() -> isWell ? 200 : 500, blocking);
        workers.thread.execute(() -> {
            byId.put(version.id, version);
            version.pool.scale(limit, version.isManaged && !isStartup ? whenDone : null);
        });
        return done.whenComplete((status, error) -> forgetIfUnregistered(version));
    }

    @Override
    public List<WorkerThread> getWorkers(ModelVersionName name) {
        return managed(name).map(this::workersOf).orElseGet(() -> super.getWorkers(name));
    }

    @Override
    public Map<Integer, WorkerThread> getWorkers() {
        Map<Integer, WorkerThread> byPid = super.getWorkers();
        versions().forEach(each -> workersOf(each).forEach(w -> byPid.put(w.getPid(), w)));
        return byPid;
    }

    @Override
    public boolean hasNoWorker(ModelVersionName name) {
        return managed(name)
                .map(version -> version.model.getMinWorkers() == 0)
                .orElseGet(() -> super.hasNoWorker(name));
    }

    @Override
    public int getNumRunningWorkers(ModelVersionName name) {
        return managed(name).map(Registry::healthy).orElseGet(() -> super.getNumRunningWorkers(name));
    }

    @Override
    public int getNumHealthyWorkers(ModelVersionName name) {
        return managed(name).map(Registry::healthy).orElseGet(() -> super.getNumHealthyWorkers(name));
    }

    /** TorchServe compares its counts of workers with minWorkers, which a quiet model lacks. */
    private static int healthy(ModelVersion version) {
        return version.pool.commands().failure == null ? version.model.getMinWorkers() : 0;
    }

    private Optional<ModelVersion> managed(ModelVersionName name) {
        try {
            return Optional.ofNullable(find(name.getModelName(), name.getVersion()))
                    .filter(version -> version.isManaged);
        } catch (Refusal missing) {
            return Optional.empty();
        }
    }

    private ModelVersion add(Model model, boolean isStartup) {
        boolean needsTorchServe = model.isSequenceBatching()
                || model.isContinuousBatching()
                || model.isAsyncCommunication()
                || model.isUseJobTicket()
                || model.getParallelLevel() > 0
                || model.getRuntimeType() == Manifest.RuntimeType.LSP
                || ConfigManager.getInstance().isCPULauncherEnabled();
        var settings = new Pool.Settings(
                model.getModelName(),
                model.getVersion(),
                model.getBatchSize(),
                model.getMaxBatchDelay() / 1000.0,
                // TorchServe's workers hold a batch as it fills, so it may exceed their queue.
                Math.max(model.getJobQueueRemainingCapacity(), model.getBatchSize()),
                model.getStartupTimeout(),
                model.getResponseTimeout(),
                QUARANTINE_SECONDS);
        String id = String.valueOf(count.incrementAndGet());
        var metrics = new ModelMetrics(settings.name(), settings.version());
        Pool pool = new Pool(settings, metrics, Clock.SYSTEM, workers.scheduler, workers.reservations,
                (changed, isUrgent) -> withId(id).ifPresent(each -> listener.accept(each, isUrgent)));
        if (!needsTorchServe) {
            divertQueue(model, pool);
        }
        return new ModelVersion(id, model, pool, metrics, isStartup, !needsTorchServe);
    }

    private void forgetIfUnregistered(ModelVersion version) {
        if (!isRegistered(version) && version.model.getMinWorkers() == 0) {
            byModel.remove(version.model);
            workers.thread.execute(() -> {
                byId.remove(version.id);
                listener.accept(version, false);
            });
        }
    }

    private static Model registered(String name, String version) {
        try {
            Model model = ModelManager.getInstance().getModel(name, version);
            if (model == null) {
                throw Reason.NOT_FOUND.because("Model not found: %s", name);
            }
            return model;
        } catch (ModelVersionNotFoundException missing) {
            throw Reason.VERSION_NOT_FOUND.because("%s", missing.getMessage());
        }
    }

    private static boolean isRegisteredAs(Model model, String version) {
        try {
            return registered(model.getModelName(), version) == model;
        } catch (Refusal missing) {
            return false;
        }
    }

    /** Sends to the pool what gRPC, workflows and the management API put in the model's queue. */
    @SuppressWarnings("unchecked")
    private void divertQueue(Model model, Pool pool) {
        var diversion = new LinkedBlockingDeque<Job>() {
            @Override
            public boolean offer(Job job) {
                JobCall call = new JobCall(job, Double.POSITIVE_INFINITY, blocking);
                workers.thread.execute(() -> pool.admit(call));
                return true;
            }

            @Override
            public int size() {
                return pool.queued();
            }

            @Override
            public int remainingCapacity() {
                return Math.max(0, pool.settings.queueSize() - size());
            }
        };
        try {
            Field queues = Model.class.getDeclaredField("jobsDb");
            queues.setAccessible(true);
            ((Map<String, Object>) queues.get(model)).put(Model.DEFAULT_DATA_QUEUE, diversion);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException("This is not TorchServe 0.12.0", error);
        }
    }
}
