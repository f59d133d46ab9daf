package servekit.front.http;

import java.io.File;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.function.Predicate;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import servekit.front.metrics.CpuTime;
import servekit.front.pools.InFlight;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal.Reason;
import servekit.front.supervisor.Reports;
import servekit.front.supervisor.Supervisor;
import servekit.front.torchserve.Registry;
import servekit.front.torchserve.Stores;
import servekit.front.workers.ModelVersion;

/** The health routes, and the routes under /servekit/ that `status`, `deploy` and `stop` use. */
final class Operations {
    private static final Pattern MODEL_READY =
            Pattern.compile("/v2/models/([^/]+)(?:/versions/([^/]+))?/ready");
    private static final Pattern TRIAL =
            Pattern.compile("PUT /servekit/(canary|shadow)/([^/]+)/([^/]+)/([01]\\.\\d+)");
    private static final Pattern LOAD = Pattern.compile("PUT /servekit/load/([^/]+)/(\\d{1,4})");
    private static final File UNSERVED = new File(System.getProperty("java.io.tmpdir"), "unserved.json");
    // A pod keeps this over its container's restarts, and a new pod starts without it.
    private static final File HAS_BEEN_READY = new File(".servekit/has-been-ready");

    /** The requests that `stop` waits for: all but the probes and the management calls. */
    final InFlight work = new InFlight();

    private final Registry registry;
    private final Supervisor supervisor;
    private final Reports reports;
    private volatile boolean isStopping;

    Operations(Registry registry, Supervisor supervisor) {
        this.registry = registry;
        this.supervisor = supervisor;
        reports = new Reports(registry);
    }

    /** Returns false for any other route. */
    boolean answerHealth(Exchange exchange, String path) {
        Matcher model = MODEL_READY.matcher(path);
        if (model.matches()) {
            ModelVersion version = registry.find(model.group(1), model.group(2));
            boolean isReady = version != null && registry.canAnswer(version) && !isStopping;
            Replies.send(exchange, isReady ? 200 : 503, Map.of("name", model.group(1), "ready", isReady));
        } else if (path.equals("/v2/health/live")) {
            List<String> stalled = registry.workers.liveness.stalled();
            Replies.send(exchange, stalled.isEmpty() ? 200 : 503,
                    stalled.isEmpty() ? Map.of("live", true) : Map.of("live", false, "stalled", stalled));
        } else if (path.equals("/v2/health/ready")) {
            sendVerdict(exchange, "ready", isWhollyReady());
        } else if (path.equals("/v2/health/serving")) {
            sendVerdict(exchange, "serving", isServing());
        } else if (path.equals("/v2/health/started")) {
            if (isWhollyReady()) {
                HAS_BEEN_READY.mkdir();
            }
            sendVerdict(exchange, "started", HAS_BEEN_READY.exists() && isServing());
        } else if (path.equals("/ping")) {
            boolean isWell = everyDefault(version -> version.pool.commands().failure == null);
            Replies.send(exchange, isWell ? 200 : 500, Map.of("status", isWell ? "Healthy" : "Unhealthy"));
        } else {
            return false;
        }
        return true;
    }

    /** Returns false for any other route. */
    boolean manage(Exchange exchange, String path) {
        String call = exchange.request.method() + " " + path;
        Matcher trial = TRIAL.matcher(call);
        Matcher load = LOAD.matcher(call);
        if (load.matches()) {
            registry.blocking.execute(() -> load(exchange, load.group(1), Integer.parseInt(load.group(2))));
        } else if (trial.matches()) {
            Pool live = managedPool(trial.group(2), null);
            Pool candidate = managedPool(trial.group(2), trial.group(3));
            double share = Double.parseDouble(trial.group(4));
            registry.workers.thread.execute(() -> Replies.send(exchange, 200, trial.group(1).equals("canary")
                    ? live.setCanary(candidate, share, new Random())
                    : live.setShadow(candidate, share, new Random())));
        } else if (call.equals("GET /servekit/state") || call.equals("PUT /servekit/stopping")) {
            isStopping |= path.endsWith("stopping");
            registry.blocking.execute(() -> Replies.send(exchange, 200, state()));
        } else {
            return false;
        }
        return true;
    }

    /** The fields of ServerStatus in front/reports.py. */
    private Map<String, Object> state() {
        Map<ModelVersion, Map<String, Object>> models = new HashMap<>();
        double quietSeconds = registry.workers.thread.ask(() -> {
            registry.versions().forEach(version -> models.put(version, reports.status(version)));
            return work.quietSeconds();
        });
        models.forEach((version, report) -> report.putAll(version.metrics.summary()));
        return Map.of(
                "isStopping", isStopping,
                "quietSeconds", quietSeconds,
                "cpuSeconds", CpuTime.seconds(),
                "usedBytes", supervisor.usedBytes,
                "budgetBytes", supervisor.budgetBytes,
                "models", models.values());
    }

    private static void sendVerdict(Exchange exchange, String key, boolean holds) {
        Replies.send(exchange, holds ? 200 : 503, Map.of(key, holds));
    }

    private boolean isWhollyReady() {
        return !isStopping && everyDefault(registry::canAnswer) && !UNSERVED.exists();
    }

    private boolean isServing() {
        return !isStopping && !everyDefault(version -> !registry.canAnswer(version));
    }

    /** Loads an archive that was damaged when the server started: see server/unserved.py. */
    private void load(Exchange exchange, String entry, int workers) {
        try {
            if (!UNSERVED.exists() || !Stores.admit(entry, null)) {
                throw new IllegalStateException("the server is waiting for no such archive");
            }
            registry.load(entry, workers);
            Replies.send(exchange, 200, Map.of());
        } catch (Exception error) {
            Replies.refuse(exchange, Reason.BAD_REQUEST.because("%s can't be loaded: %s", entry, error.getMessage()));
        }
    }

    private boolean everyDefault(Predicate<ModelVersion> test) {
        return registry.versions().stream().allMatch(v -> test.test(v) || !registry.isDefault(v));
    }

    private Pool managedPool(String name, String version) {
        ModelVersion found = registry.find(name, version);
        if (found == null || !found.isManaged) {
            throw Reason.BAD_REQUEST.because(
                    "TorchServe itself runs the workers of %s, so it can't have a canary or a shadow.", name);
        }
        return found.pool;
    }
}
