package servekit.front.workers;

import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;

/** Notices when a thread or process that requests depend on has stopped making progress. */
public final class Liveness {
    private static final int STALLED_SECONDS = 15;

    // Counted in ticks and not by the clock, so a pause of the whole machine is no stall.
    private final Map<String, Integer> silentSeconds = new ConcurrentHashMap<>();
    private final ScheduledExecutorService ticker =
            Executors.newSingleThreadScheduledExecutor(task -> FleetThread.daemon("liveness", task));

    Liveness() {
        everySecond(() -> silentSeconds.replaceAll((part, seconds) -> seconds + 1));
    }

    /** Notes that a part works. From its first beat on, the part must keep beating. */
    public void beat(String part) {
        silentSeconds.put(part, 0);
    }

    public List<String> stalled() {
        var parts = silentSeconds.entrySet().stream().filter(part -> part.getValue() > STALLED_SECONDS);
        return parts.map(Map.Entry::getKey).sorted().toList();
    }

    /** Has a part run a beat every second. */
    void watch(String part, Executor executor) {
        beat(part);
        everySecond(() -> executor.execute(() -> beat(part)));
    }

    private void everySecond(Runnable task) {
        ticker.scheduleWithFixedDelay(task, 1, 1, TimeUnit.SECONDS);
    }
}
