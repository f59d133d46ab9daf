package servekit.front.metrics;

import io.prometheus.client.Collector;
import io.prometheus.client.Collector.MetricFamilySamples;
import io.prometheus.client.Collector.MetricFamilySamples.Sample;
import io.prometheus.client.CollectorRegistry;
import io.prometheus.client.SimpleCollector;
import io.prometheus.client.exporter.common.TextFormat;
import java.io.IOException;
import java.io.StringWriter;
import java.io.UncheckedIOException;
import java.lang.reflect.Field;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Pattern;
import servekit.front.pools.Clock;
import servekit.front.torchserve.Registry;
import servekit.front.workers.ModelVersion;

/**
 * Writes /metrics. It forgets the series of retired versions. In a large fleet it leaves out most
 * series of a quiet model, whose values are kept, so that no counter seems to start again.
 */
public final class Scrape {
    private static final int SMALL_FLEET = 50;
    private static final double QUIET_SECONDS = 600;
    private static final int SLEEPERS_IN_FULL = 20;
    // What the alerts need in order to see a quiet model's first errors.
    private static final Set<String> ALWAYS = Set.of(
            "servekit_request_seconds_count", "servekit_worker_restarts_total", "servekit_evictions_total",
            "servekit_wakes_total", "servekit_workers", "servekit_refusals_total");
    // TorchServe gives a worker's histograms 15 buckets.
    private static final Pattern STAGE = Pattern.compile("servekit_(decode|preprocess|model|postprocess)_seconds");
    private static final Set<String> STAGE_BUCKETS = Set.of("0.005", "0.025", "0.1", "0.5", "2.5", "+Inf");

    private final Registry registry;

    public Scrape(Registry registry) {
        this.registry = registry;
    }

    /** The parameter `model` names models to give in full, and `name[]` picks metrics. */
    public synchronized byte[] text(Map<String, List<String>> query) {
        Map<String, Set<String>> versions = new HashMap<>();
        Set<String> inFull = registry.workers.thread.ask(() -> {
            registry.versions().forEach(each -> versions
                    .computeIfAbsent(each.model.getModelName(), name -> new HashSet<>(Set.of("default")))
                    .add(each.model.getVersion()));
            return versions.size() <= SMALL_FLEET ? new HashSet<>(versions.keySet()) : latelyUsed();
        });
        inFull.addAll(query.getOrDefault("model", List.of()));
        var names = new HashSet<>(query.getOrDefault("name[]", List.of()));
        StringWriter text = new StringWriter();
        for (var family : Collections.list(CollectorRegistry.defaultRegistry.filteredMetricFamilySamples(names))) {
            List<Sample> kept = new ArrayList<>();
            boolean isStage = STAGE.matcher(family.name).matches();
            for (Sample sample : family.samples) {
                String name = label(sample, ModelMetrics.NAME);
                String version = label(sample, ModelMetrics.VERSION);
                if (version != null && !versions.getOrDefault(name, Set.of()).contains(version)) {
                    forget(family.name, sample);
                    continue;
                }
                name = name == null ? label(sample, "ModelName") : name;
                boolean isQuiet = versions.containsKey(name) && !inFull.contains(name);
                String bucket = label(sample, "le");
                boolean isThinned = isStage && bucket != null && !STAGE_BUCKETS.contains(bucket);
                if (isQuiet ? ALWAYS.contains(sample.name) : !isThinned) {
                    kept.add(sample);
                }
            }
            write(text, new MetricFamilySamples(family.name, family.type, family.help, withoutEmptyBuckets(kept)));
        }
        return text.toString().getBytes(StandardCharsets.UTF_8);
    }

    private Set<String> latelyUsed() {
        List<ModelVersion> used = new ArrayList<>(registry.versions());
        used.removeIf(each -> each.isManaged && !wasUsedLately(each));
        used.sort((one, other) -> Double.compare(other.pool.lastUsed(), one.pool.lastUsed()));
        Set<String> names = new HashSet<>();
        int sleepers = 0;
        for (ModelVersion each : used) {
            if (!registry.workersOf(each).isEmpty() || ++sleepers <= SLEEPERS_IN_FULL) {
                names.add(each.model.getModelName());
            }
        }
        return names;
    }

    private static boolean wasUsedLately(ModelVersion version) {
        double lastUsed = version.pool.lastUsed();
        return lastUsed > 0 && Clock.SYSTEM.now() - lastUsed < QUIET_SECONDS;
    }

    /** An error's status that has never occurred needs only its count. */
    private static List<Sample> withoutEmptyBuckets(List<Sample> samples) {
        Set<List<String>> empty = new HashSet<>();
        for (Sample each : samples) {
            if (each.name.equals("servekit_request_seconds_count") && each.value == 0 && !label(each, "status").equals("200")) {
                empty.add(each.labelValues);
            }
        }
        if (!empty.isEmpty()) {
            samples.removeIf(each -> !each.name.endsWith("_count") && empty.contains(series(each)));
        }
        return samples;
    }

    @SuppressWarnings("unchecked")
    private static void forget(String family, Sample sample) {
        try {
            Field field = CollectorRegistry.class.getDeclaredField("namesToCollectors");
            field.setAccessible(true);
            var collectors = (Map<String, Collector>) field.get(CollectorRegistry.defaultRegistry);
            if (collectors.get(family) instanceof SimpleCollector<?> collector) {
                collector.remove(series(sample).toArray(String[]::new));
            }
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException("This is not TorchServe 0.12.0", error);
        }
    }

    /** A sample's labels, less its bucket. */
    private static List<String> series(Sample sample) {
        return sample.labelValues.subList(0, sample.labelValues.size() - (label(sample, "le") == null ? 0 : 1));
    }

    private static String label(Sample sample, String name) {
        int index = sample.labelNames.indexOf(name);
        return index < 0 ? null : sample.labelValues.get(index);
    }

    private static void write(StringWriter text, MetricFamilySamples family) {
        try {
            TextFormat.write004(text, Collections.enumeration(List.of(family)));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
