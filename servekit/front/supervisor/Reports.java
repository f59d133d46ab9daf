package servekit.front.supervisor;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.pytorch.serve.wlm.WorkerThread;
import servekit.front.pools.Pool;
import servekit.front.torchserve.Registry;
import servekit.front.workers.ModelVersion;
import servekit.front.workers.Worker;

/** Describes the pools, on the fleet's thread. front/reports.py explains the fields. */
public final class Reports {
    private final Registry registry;

    public Reports(Registry registry) {
        this.registry = registry;
    }

    /** The fields of ModelStatus, less the metrics. */
    public Map<String, Object> status(ModelVersion version) {
        Pool pool = version.pool;
        Map<String, Object> report = common(version);
        report.put("isDefault", registry.isDefault(version));
        report.put("isRegistered", registry.isRegistered(version));
        report.put("canAnswer", registry.canAnswer(version));
        report.put("failure", pool.commands().failure);
        report.put("target", version.isManaged ? pool.commands().target : pool.limit());
        report.put("batchDelay", version.model.getMaxBatchDelay());
        report.put("queueSize", pool.settings.queueSize());
        report.put("quietSeconds", pool.inFlight.quietSeconds());
        return report;
    }

    /** The fields of PoolUpdate. */
    Map<String, Object> update(ModelVersion version) {
        Pool pool = version.pool;
        Map<String, Object> report = common(version);
        report.put("id", version.id);
        report.put("isRemoved", registry.withId(version.id).isEmpty());
        report.put("isAtStart", version.isAtStart);
        report.put("wasChecked", pool.commands().isChecked);
        report.put("isManaged", version.isManaged);
        report.put("isScaled", pool.isScaled());
        report.put("isAwaited", pool.isAwaited());
        report.put("waitingSince", pool.waitingSince());
        report.put("lastUsed", pool.lastUsed());
        report.put("description", version.description);
        return report;
    }

    /** The fields of each Reservation. */
    List<Map<String, Object>> reservations() {
        var open = registry.workers.reservations.open();
        Map<Pool, String> ids = new HashMap<>();
        if (!open.isEmpty()) {
            registry.versions().forEach(version -> ids.put(version.pool, version.id));
        }
        return open.stream().map(each -> {
            Map<String, Object> report = new HashMap<>(Map.of(
                    "id", each.id,
                    "needed", each.needed,
                    "wanted", each.wanted,
                    "granted", each.granted,
                    "since", each.since));
            report.put("model", ids.get(each.pool));
            report.put("worker", each.worker);
            return report;
        }).toList();
    }

    private Map<String, Object> common(ModelVersion version) {
        Pool pool = version.pool;
        Map<String, Object> report = new HashMap<>();
        report.put("name", pool.settings.name());
        report.put("version", pool.settings.version());
        report.put("folder", version.model.getModelDir().getAbsolutePath());
        report.put("batchSize", pool.settings.batchSize());
        report.put("limit", pool.limit());
        report.put("queued", version.model.getPendingRequestsInJobQueue());
        report.put("failedLoads", pool.failedLoads());
        report.put("loadError", pool.loadError());
        List<WorkerThread> workers = registry.workersOf(version);
        report.put("workers", workers.stream().map(Reports::worker).toList());
        return report;
    }

    private static Map<String, Object> worker(WorkerThread any) {
        Map<String, Object> report = new HashMap<>();
        report.put("id", any.getWorkerId());
        report.put("pid", any.getPid());
        report.put("bytes", any.getMemory());
        report.put("isLoaded", Registry.isLoaded(any));
        if (any instanceof Worker worker) {
            report.put("isBusy", worker.hasWork());
            report.put("isEnding", worker.isEnding());
            report.put("isShared", worker.isShared());
            report.put("started", worker.started);
            report.put("lastUsed", worker.lastUsed);
        }
        return report;
    }
}
