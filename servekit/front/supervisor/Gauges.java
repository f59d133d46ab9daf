package servekit.front.supervisor;

import io.prometheus.client.Collector;
import io.prometheus.client.GaugeMetricFamily;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.ToDoubleFunction;
import org.pytorch.serve.wlm.WorkerThread;
import servekit.front.metrics.ModelMetrics;
import servekit.front.torchserve.Registry;
import servekit.front.workers.ModelVersion;

/** The fleet's gauges. They are read at each scrape, so a removed model leaves no stale value. */
public final class Gauges extends Collector {
    private final Registry registry;
    private final Supervisor supervisor;

    public Gauges(Registry registry, Supervisor supervisor) {
        this.registry = registry;
        this.supervisor = supervisor;
    }

    @Override
    public List<MetricFamilySamples> collect() {
        return List.of(
                byModel("queue_depth", "Requests that wait.",
                        version -> version.model.getPendingRequestsInJobQueue()),
                byModel("workers", "Worker processes; 0 while the model sleeps.",
                        version -> registry.workersOf(version).size()),
                byModel("model_memory_bytes", "The summed PSS of the model's workers.",
                        each -> registry.workersOf(each).stream().mapToLong(WorkerThread::getMemory).sum()),
                new GaugeMetricFamily("servekit_memory_bytes",
                        "The summed PSS of the server's processes.", supervisor.usedBytes),
                new GaugeMetricFamily("servekit_memory_budget_bytes",
                        "The server's memory budget.", supervisor.budgetBytes));
    }

    private GaugeMetricFamily byModel(String name, String help, ToDoubleFunction<ModelVersion> value) {
        Map<List<String>, Double> sums = new LinkedHashMap<>(); // two registrations share a series
        for (ModelVersion each : registry.versions()) {
            List<String> labels = List.of(each.model.getModelName(), each.model.getVersion());
            sums.merge(labels, value.applyAsDouble(each), Double::sum);
        }
        var names = List.of(ModelMetrics.NAME, ModelMetrics.VERSION);
        var gauge = new GaugeMetricFamily("servekit_" + name, help, names);
        sums.forEach(gauge::addMetric);
        return gauge;
    }
}
