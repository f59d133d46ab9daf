package servekit;

import io.netty.channel.EventLoop;
import io.netty.channel.EventLoopGroup;
import java.io.IOException;
import java.lang.reflect.Field;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Future;
import java.util.concurrent.LinkedBlockingDeque;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.function.Predicate;
import org.pytorch.serve.archive.model.Manifest;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelVersionName;
import org.pytorch.serve.wlm.WorkLoadManager;
import org.pytorch.serve.wlm.WorkerThread;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * All models' pools, in place of TorchServe's manager of workers. One thread owns the pools, the
 * workers and the scheduler, so they need no locks.
 */
public final class Fleet extends WorkLoadManager {
    private static final Logger LOG = LoggerFactory.getLogger(Fleet.class);
    // A worker's id is also its port, where there are no Unix sockets. The first ids are left for
    // the workers that TorchServe runs.
    private static final int FIRST_ID = ConfigManager.getInstance().getInitialWorkerPort() + 1000;
    private static final int IDS = 20_000;

    private static final Map<ModelVersionName, Pool> pools = new ConcurrentHashMap<>();
    private static final Map<String, Pool> poolsById = new ConcurrentHashMap<>();
    private static final Map<String, Worker> workers = new HashMap<>();
    private static final AtomicInteger poolCount = new AtomicInteger();
    private static Fleet instance;
    private static int workerCount;
    private static Future<?> alarm;
    static final Scheduler<Pool> scheduler =
            new Scheduler<>(Runtime.getRuntime().availableProcessors(), Clock::now, Fleet::setAlarm);
    static EventLoop thread;
    static volatile boolean isStopping;

    public Fleet(ConfigManager config, EventLoopGroup backend) throws IOException {
        super(config, backend);
        instance = this;
        thread = backend.next();
        IdleCores.open();
        ForkServer.start();
        Thread supervisor = new Thread(new Supervisor(), "supervisor");
        supervisor.setDaemon(true);
        supervisor.start();
    }

    static void run(Runnable task) {
        if (!thread.isShuttingDown()) {
            thread.execute(task);
        }
    }

    static Future<?> runIn(double seconds, Runnable task) {
        return thread.schedule(task, (long) (seconds * 1e9), TimeUnit.NANOSECONDS);
    }

    private static void setAlarm(double due) {
        if (alarm != null) {
            alarm.cancel(false);
        }
        alarm = Double.isFinite(due) ? runIn(due - Clock.now(), scheduler::dispatch) : null;
    }

    /** Runs code of TorchServe's that may throw, as gRPC's does once its client has left. */
    static void guarded(Runnable task) {
        try {
            task.run();
        } catch (RuntimeException error) {
            LOG.warn("A reply could not be sent: {}", error.toString());
        }
    }

    static Collection<Pool> pools() {
        return poolsById.values();
    }

    /** Returns null for a model that was registered with no workers. */
    static Pool poolOf(Model model) {
        return pools.get(model.getModelVersionName());
    }

    static boolean isDefault(Pool pool) {
        return isRegistered(pool.model, null);
    }

    static boolean everyDefault(Predicate<Pool> test) {
        return pools().stream().allMatch(pool -> test.test(pool) || !isDefault(pool));
    }

    static void withPool(String id, Consumer<Pool> action) {
        if (poolsById.containsKey(id)) {
            action.accept(poolsById.get(id));
        }
    }

    static void withWorker(String id, Consumer<Worker> action) {
        if (workers.containsKey(id)) {
            action.accept(workers.get(id));
        }
    }

    static void startWorker(Pool pool) {
        int id;
        do {
            id = FIRST_ID + workerCount++ % IDS;
        } while (workers.containsKey(String.valueOf(id)));
        Worker worker = new Worker(pool, id, leastUsedGpu(pool.model));
        workers.put(worker.getWorkerId(), worker);
        pool.workers.add(worker);
        worker.start();
        Supervisor.tell(pool, false);
    }

    static void forget(Worker worker) {
        workers.remove(worker.getWorkerId());
        worker.pool.workers.remove(worker);
    }

    static List<WorkerThread> workersOf(Model model) {
        return instance.getWorkers(model.getModelVersionName());
    }

    @Override
    public CompletableFuture<Integer> modelChanged(Model model, boolean isStartup, boolean isEnd) {
        Pool pool = pools.computeIfAbsent(model.getModelVersionName(), name -> add(model, isStartup));
        int limit = model.getMinWorkers();
        CompletableFuture<Integer> done =
                pool.isManaged ? new CompletableFuture<>() : super.modelChanged(model, isStartup, isEnd);
        if (isEnd) { // the workers end with the JVM
            return pool.isManaged ? CompletableFuture.completedFuture(200) : done;
        }
        CompletableFuture<Integer> settled =
                done.whenComplete((status, error) -> removeIfUnregistered(pool));
        run(() -> {
            pool.isScaled = poolsById.put(pool.id, pool) != null;
            pool.limit = limit;
            if (pool.isManaged && !isStartup) {
                pool.scalings.add(done);
            }
            pool.changed(!isStartup);
        });
        return settled;
    }

    @Override
    public List<WorkerThread> getWorkers(ModelVersionName name) {
        return isManaged(name) ? List.copyOf(pools.get(name).workers) : super.getWorkers(name);
    }

    @Override
    public Map<Integer, WorkerThread> getWorkers() {
        Map<Integer, WorkerThread> byPid = super.getWorkers();
        pools().forEach(pool -> pool.workers.forEach(worker -> byPid.put(worker.getPid(), worker)));
        return byPid;
    }

    @Override
    public boolean hasNoWorker(ModelVersionName name) {
        return isManaged(name) ? pools.get(name).model.getMinWorkers() == 0 : super.hasNoWorker(name);
    }

    /** TorchServe compares these two counts with minWorkers, which a quiet model does not have. */
    @Override
    public int getNumRunningWorkers(ModelVersionName name) {
        return isManaged(name) ? getNumHealthyWorkers(name) : super.getNumRunningWorkers(name);
    }

    @Override
    public int getNumHealthyWorkers(ModelVersionName name) {
        if (!isManaged(name)) {
            return super.getNumHealthyWorkers(name);
        }
        Pool pool = pools.get(name);
        return pool.orders.failure == null ? pool.model.getMinWorkers() : 0;
    }

    private static boolean isManaged(ModelVersionName name) {
        Pool pool = pools.get(name);
        return pool != null && pool.isManaged;
    }

    private static Pool add(Model model, boolean isStartup) {
        boolean needsTorchServe = model.isSequenceBatching()
                || model.isContinuousBatching()
                || model.isAsyncCommunication()
                || model.isUseJobTicket()
                || model.getParallelLevel() > 0
                || model.getRuntimeType() == Manifest.RuntimeType.LSP
                || ConfigManager.getInstance().isCPULauncherEnabled();
        Pool pool = new Pool("" + poolCount.incrementAndGet(), model, isStartup, !needsTorchServe);
        if (pool.isManaged) {
            divertQueue(pool);
        }
        return pool;
    }

    private static void removeIfUnregistered(Pool pool) {
        if (!isRegistered(pool.model, pool.model.getVersion())) {
            pools.remove(pool.model.getModelVersionName(), pool);
            run(() -> {
                poolsById.remove(pool.id);
                Supervisor.tell(pool, false);
            });
        }
    }

    private static boolean isRegistered(Model model, String version) {
        try {
            return Target.find(model.getModelName(), version) == model;
        } catch (Refusal missing) {
            return false;
        }
    }

    /** Sends to the pool what gRPC, workflows and the management API put in the model's queue. */
    @SuppressWarnings("unchecked")
    private static void divertQueue(Pool pool) {
        var diversion = new LinkedBlockingDeque<Job>() {
            @Override
            public boolean offer(Job job) {
                run(() -> pool.admit(new Call(job, null, Double.POSITIVE_INFINITY)));
                return true;
            }

            @Override
            public int size() {
                return pool.queue.size();
            }

            @Override
            public int remainingCapacity() {
                return Math.max(0, pool.queue.capacity - size());
            }
        };
        try {
            Field queues = Model.class.getDeclaredField("jobsDb");
            queues.setAccessible(true);
            ((Map<String, Object>) queues.get(pool.model)).put(Model.DEFAULT_DATA_QUEUE, diversion);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException("This is not TorchServe 0.12.0", error);
        }
    }

    /** Returns -1 for a model that has no GPU. */
    private static int leastUsedGpu(Model model) {
        int best = -1;
        long fewest = Long.MAX_VALUE;
        for (int index = 0; index < model.getNumCores(); index++) {
            int gpu = model.isHasCfgDeviceIds() ? model.getDeviceIds().get(index) : index;
            // A model's own workers spread first.
            long load = workers.values().stream()
                    .filter(worker -> worker.getGpuId() == gpu)
                    .mapToLong(worker -> worker.pool.model == model ? IDS : 1)
                    .sum();
            if (load < fewest) {
                best = gpu;
                fewest = load;
            }
        }
        return best;
    }
}
