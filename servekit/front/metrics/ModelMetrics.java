package servekit.front.metrics;

import io.prometheus.client.Counter;
import io.prometheus.client.Histogram;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import servekit.front.pools.Clock;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal;

/** One model version's Prometheus metrics, and the recent figures that `status` shows. */
public final class ModelMetrics implements Pool.Metrics {
    public static final String NAME = "model_name";
    public static final String VERSION = "model_version";
    private static final double[] BUCKETS = {
        .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600
    };
    private static final double[] FEW_BUCKETS = {.01, .05, .25, 1, 5, 30, 120};
    private static final int RECENT_REPLIES = 1000;
    private static final int RATE_SECONDS = 60;

    private static final Histogram REQUEST = histogram("request_seconds", BUCKETS,
            "Time from a request's last byte to its reply.", NAME, VERSION, "status");
    private static final Histogram WAIT = histogram("queue_wait_seconds", FEW_BUCKETS,
            "Time in the queue, a wake included.", NAME, VERSION);
    private static final Histogram LOAD = histogram("worker_load_seconds", FEW_BUCKETS,
            "Time from a worker's start until it can answer.", NAME, VERSION);
    private static final Counter REFUSALS = counter("refusals_total",
            "Requests that the front answered with an error.", NAME, VERSION, "reason");
    private static final Counter RESTARTS = counter("worker_restarts_total",
            "Workers that crashed, hung or failed to load.", NAME, VERSION);
    private static final Counter WAKES = counter("wakes_total",
            "Times that a request woke the model.", NAME, VERSION);
    private static final Counter EVICTIONS = counter("evictions_total",
            "Times that the model was put to sleep to free memory.", NAME, VERSION);

    private record Reply(double at, double seconds) {}

    public final AnswerMetrics answers;

    private final String name;
    private final String version;
    private final Deque<Reply> recent = new ArrayDeque<>();
    private final Map<String, Integer> refusals = new HashMap<>();

    public ModelMetrics(String name, String version) {
        this.name = name;
        this.version = version;
        answers = new AnswerMetrics(name, version);
        // A counter must be seen at zero, or increase() misses its first rise.
        List.of(RESTARTS, WAKES, EVICTIONS).forEach(counter -> counter.labels(name, version));
        List.of("200", "500", "503", "504").forEach(status -> REQUEST.labels(name, version, status));
        List.of("queue_full", "unavailable").forEach(reason -> REFUSALS.labels(name, version, reason));
    }

    @Override
    public synchronized void replied(int status, double seconds) {
        REQUEST.labels(name, version, String.valueOf(status)).observe(seconds);
        if (status < 400) {
            recent.add(new Reply(Clock.SYSTEM.now(), seconds));
        }
        if (recent.size() > RECENT_REPLIES) {
            recent.remove();
        }
    }

    @Override
    public synchronized void refused(Refusal.Reason reason) {
        REFUSALS.labels(name, version, reason.label()).inc();
        refusals.merge(reason.label(), 1, Integer::sum);
    }

    @Override
    public void waited(double seconds) {
        WAIT.labels(name, version).observe(seconds);
    }

    public void loaded(double seconds) {
        LOAD.labels(name, version).observe(seconds);
    }

    public void restarted() {
        RESTARTS.labels(name, version).inc();
    }

    public void woken() {
        WAKES.labels(name, version).inc();
    }

    public void evicted() {
        EVICTIONS.labels(name, version).inc();
    }

    public synchronized Map<String, Object> summary() {
        Map<String, Object> summary = new HashMap<>();
        summary.put("refusals", Map.copyOf(refusals));
        summary.put("restarts", (long) RESTARTS.labels(name, version).get());
        summary.put("wakes", (long) WAKES.labels(name, version).get());
        if (!recent.isEmpty()) {
            double[] seconds = recent.stream().mapToDouble(Reply::seconds).sorted().toArray();
            summary.put("p50", seconds[(int) Math.ceil(0.5 * seconds.length) - 1]);
            summary.put("p99", seconds[(int) Math.ceil(0.99 * seconds.length) - 1]);
            double now = Clock.SYSTEM.now();
            double kept = recent.size() < RECENT_REPLIES ? RATE_SECONDS : now - recent.peek().at;
            double span = Math.min(RATE_SECONDS, kept);
            summary.put("rate", recent.stream().filter(r -> now - r.at <= span).count() / span);
        }
        return summary;
    }

    private static Histogram histogram(String name, double[] buckets, String help, String... labels) {
        return Histogram.build("servekit_" + name, help).labelNames(labels).buckets(buckets).register();
    }

    private static Counter counter(String name, String help, String... labels) {
        return Counter.build("servekit_" + name, help).labelNames(labels).register();
    }
}
