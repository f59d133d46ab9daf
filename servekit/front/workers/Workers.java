package servekit.front.workers;

import io.netty.channel.EventLoopGroup;
import java.io.IOException;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Future;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;
import servekit.front.pools.Clock;
import servekit.front.pools.Pool;
import servekit.front.pools.Reservations;
import servekit.front.pools.Scheduler;

/** All models' workers, and what they share. Only the fleet's thread calls these methods. */
public final class Workers {
    private static final int IDS = 20_000;

    public final FleetThread thread = new FleetThread();
    public final Scheduler<Pool> scheduler =
            new Scheduler<>(Runtime.getRuntime().availableProcessors(), Clock.SYSTEM, this::setAlarm);

    public final Reservations reservations = new Reservations(Long.getLong("servekit.allowanceBytes"), Clock.SYSTEM);
    public final Liveness liveness = new Liveness();

    final EventLoopGroup sockets; // copies the batches and their replies
    final ForkServer forkServer = new ForkServer();
    final IdleCores idleCores = new IdleCores(scheduler::freeCores);

    // A worker's id is also its port, where there are no Unix sockets. The first ids are left for
    // the workers that TorchServe runs.
    private final int firstId = ConfigManager.getInstance().getInitialWorkerPort() + 1000;
    private final Map<String, Worker> byId = new HashMap<>();
    private int count;
    private Future<?> alarm;

    public Workers(EventLoopGroup sockets) throws IOException {
        this.sockets = sockets;
        forkServer.start();
        liveness.watch("the fleet's thread", thread);
        int number = 0;
        for (var loop : sockets) {
            liveness.watch("the workers' socket thread " + ++number, loop);
        }
        liveness.watch("the fork server", forkServer::whenAlive);
    }

    public Optional<Worker> find(String id) {
        return Optional.ofNullable(byId.get(id));
    }

    public void start(ModelVersion version) {
        if (sockets.isShuttingDown()) { // the JVM is ending
            return;
        }
        int id;
        do {
            id = firstId + count++ % IDS;
        } while (byId.containsKey(String.valueOf(id)));
        Worker worker = new Worker(this, version, id, leastUsedGpu(version.model));
        byId.put(worker.getWorkerId(), worker);
        version.pool.workers.add(worker);
        worker.start();
        version.pool.changed(false);
    }

    void forget(Worker worker) {
        byId.remove(worker.getWorkerId());
        worker.version.pool.workers.remove(worker);
    }

    private void setAlarm(double due) {
        if (alarm != null) {
            alarm.cancel(false);
        }
        double wait = due - Clock.SYSTEM.now();
        alarm = Double.isFinite(due) ? thread.runIn(wait, scheduler::dispatch) : null;
    }

    /** Returns -1 for a model that has no GPU. */
    private int leastUsedGpu(Model model) {
        int best = -1;
        long fewest = Long.MAX_VALUE;
        for (int index = 0; index < model.getNumCores(); index++) {
            int gpu = model.isHasCfgDeviceIds() ? model.getDeviceIds().get(index) : index;
            // A model's own workers spread first.
            long load = byId.values().stream()
                    .filter(worker -> worker.getGpuId() == gpu)
                    .mapToLong(worker -> worker.version.model == model ? IDS : 1)
                    .sum();
            if (load < fewest) {
                best = gpu;
                fewest = load;
            }
        }
        return best;
    }
}
