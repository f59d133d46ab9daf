package servekit.front.metrics;

import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import io.prometheus.client.Counter;
import io.prometheus.client.Histogram;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;

/** Counts what one model version says. runtime/torchserve/answers.py writes each summary. */
public final class AnswerMetrics {
    private static final Histogram BEST_SCORE = Histogram.build("servekit_best_score", "Each result's best score.")
            .labelNames(ModelMetrics.NAME, ModelMetrics.VERSION)
            .buckets(.1, .3, .5, .7, .8, .9, .95, .99)
            .register();
    private static final Counter LABELS = counter("predictions_total", "Results by their best label.", "label");
    private static final Counter FLAGS = counter("flags_total", "Results that raised a flag.", "flag");
    private static final Counter WARNINGS = counter("warnings_total", "Results that had a warning.", "type");

    private final String name;
    private final String version;
    private final Map<String, Tally> tallies =
            Map.of("label", new Tally(LABELS), "flag", new Tally(FLAGS), "warning", new Tally(WARNINGS));

    AnswerMetrics(String name, String version) {
        this.name = name;
        this.version = version;
    }

    /** A summary is a JSON list of pairs: a kind, and a text or a score. */
    public synchronized void count(String summary) {
        for (JsonElement pair : JsonParser.parseString(summary).getAsJsonArray()) {
            String kind = pair.getAsJsonArray().get(0).getAsString();
            JsonElement value = pair.getAsJsonArray().get(1);
            if (kind.equals("score")) {
                BEST_SCORE.labels(name, version).observe(value.getAsDouble());
            } else {
                tallies.get(kind).add(value.getAsString());
            }
        }
    }

    private static Counter counter(String name, String help, String label) {
        return Counter.build("servekit_" + name, help).labelNames(ModelMetrics.NAME, ModelMetrics.VERSION, label).register();
    }

    /** The first values get a series each, and later ones only once they have proved common. */
    private final class Tally {
        private static final int FIRST = 20;
        private static final int MOST = 50;
        private static final int WINDOW = 500; // of the values that have no series
        private static final int COMMON = 10; // times in a window

        private final Counter counter;
        private final Set<String> known = new HashSet<>();
        private final Map<String, Integer> lately = new HashMap<>();
        private int seen;

        Tally(Counter counter) {
            this.counter = counter;
        }

        void add(String value) {
            if (known.size() < MOST && !known.contains(value)) {
                if (known.size() < FIRST || lately.merge(value, 1, Integer::sum) >= COMMON) {
                    known.add(value);
                } else if (++seen % WINDOW == 0) {
                    lately.clear();
                }
            }
            counter.labels(name, version, known.contains(value) ? value : "(other)").inc();
        }
    }
}
