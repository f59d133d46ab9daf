package servekit.front.metrics;

import java.util.List;
import org.pytorch.serve.metrics.IMetric;
import org.pytorch.serve.metrics.Metric;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.util.ConfigManager;
import org.slf4j.LoggerFactory;

/** Feeds TorchServe's own metrics, for the work that the front has taken from TorchServe. */
public final class StockMetrics {
    private StockMetrics() {}

    public static void countRequest(String name, String version) {
        IMetric total = MetricCache.getInstance().getMetricFrontend("ts_inference_requests_total");
        if (total != null) {
            String host = ConfigManager.getInstance().getHostName();
            total.addOrUpdate(List.of(name, version == null ? "default" : version, host), 1);
        }
    }

    /** Records a metric that a worker has printed, in TorchServe's format. */
    public static void recordFromWorker(String line) {
        MetricCache cache = MetricCache.getInstance();
        try {
            Metric metric = Metric.parse(line);
            synchronized (cache) { // two workers may bring a new metric at once
                if (cache.getMetricBackend(metric.getMetricName()) == null) {
                    if (!ConfigManager.getInstance().isModelMetricsAutoDetectEnabled()) {
                        return;
                    }
                    cache.addAutoDetectMetricBackend(metric);
                }
            }
            List<String> labels = metric.getDimensionValues();
            labels.add(metric.getHostName());
            double value = Double.parseDouble(metric.getValue());
            cache.getMetricBackend(metric.getMetricName())
                    .addOrUpdate(labels, metric.getRequestId(), value);
        } catch (RuntimeException error) {
            LoggerFactory.getLogger(StockMetrics.class).error("Can't record the metric {}", line, error);
        }
    }
}
