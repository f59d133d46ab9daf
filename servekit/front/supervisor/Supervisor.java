package servekit.front.supervisor;

import java.io.BufferedReader;
import java.io.BufferedWriter;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import servekit.front.pools.Clock;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal.Reason;
import servekit.front.pools.ScalingCommands;
import servekit.front.torchserve.Registry;
import servekit.front.workers.FleetThread;
import servekit.front.workers.ModelVersion;
import servekit.front.workers.Python;
import servekit.front.workers.Worker;
import servekit.front.workers.Workers;

/**
 * Runs the supervisor process, which decides what workers there are. In turn, this sends it a line
 * on what has changed, and carries out the line that it answers. A new process is told everything.
 */
public final class Supervisor implements Runnable {
    private static final Logger LOG = LoggerFactory.getLogger(Supervisor.class);
    private static final int PASS_MILLISECONDS = 100;
    private static final double IDLE_PASS_SECONDS = 0.5;
    private static final int ANSWER_SECONDS = 30;

    /** supervisor/messages.py explains the fields. */
    private static final class Decisions {
        Map<String, ScalingCommands> commands;
        List<String> start;
        List<String> retire;
        List<String> woken;
        List<String> evicted;
        Map<String, Long> granted;
        Map<String, String> tooLarge;
        Map<String, String> noRoom;
        Map<String, Long> workerBytes;
        long usedBytes;
        long budgetBytes;
    }

    public final Heap heap = new Heap();
    public volatile long usedBytes;
    public volatile long budgetBytes;

    private final Registry registry;
    private final Workers workers;
    private final Reports reports;
    private final Semaphore urgent = new Semaphore(0);
    // Only the fleet's thread touches these.
    private final Set<ModelVersion> changed = new LinkedHashSet<>();
    private double lastPass;

    public Supervisor(Registry registry) {
        this.registry = registry;
        workers = registry.workers;
        reports = new Reports(registry);
        workers.reservations.onChange(urgent::release);
        registry.onChange((version, isUrgent) -> {
            changed.add(version);
            if (isUrgent) {
                urgent.release();
            }
        });
    }

    @Override
    public void run() {
        try {
            while (true) {
                try {
                    converse(Python.helper("supervisor", System.getProperty("java.io.tmpdir")).start());
                } catch (IOException | RuntimeException error) {
                    LOG.error("The supervisor ended ({}). Starting another.", error.getMessage());
                }
                Thread.sleep(PASS_MILLISECONDS);
            }
        } catch (InterruptedException shutdown) {
            Thread.currentThread().interrupt();
        }
    }

    private void converse(Process process) throws IOException, InterruptedException {
        FleetThread fleet = workers.thread;
        try (BufferedWriter output = process.outputWriter(StandardCharsets.UTF_8);
                BufferedReader input = process.inputReader(StandardCharsets.UTF_8)) {
            fleet.execute(() -> changed.addAll(registry.versions()));
            while (true) {
                boolean isUrgent = urgent.tryAcquire(PASS_MILLISECONDS, TimeUnit.MILLISECONDS);
                urgent.drainPermits();
                long passingBytes = heap.trim();
                Map<String, Object> update = fleet.ask(() -> update(isUrgent, passingBytes));
                if (update == null) {
                    continue;
                }
                Future<?> hung = fleet.runIn(ANSWER_SECONDS, process.toHandle()::destroyForcibly);
                output.write(Python.JSON.toJson(update) + "\n");
                output.flush();
                String answer = input.readLine();
                hung.cancel(false);
                if (answer == null) {
                    throw new IOException("status " + process.waitFor());
                }
                workers.liveness.beat("the supervisor");
                Decisions decisions = Python.JSON.fromJson(answer, Decisions.class);
                fleet.execute(() -> carryOut(decisions));
            }
        } finally {
            process.destroyForcibly();
        }
    }

    /** The fields of StateUpdate, or null if the supervisor need not hear anything yet. */
    private Map<String, Object> update(boolean isUrgent, long passingBytes) {
        Set<Pool> waiting = new LinkedHashSet<>(workers.scheduler.waiting());
        workers.reservations.open().forEach(each -> waiting.add(each.pool));
        boolean isQuiet = waiting.isEmpty() && changed.isEmpty();
        waiting.remove(null);
        waiting.forEach(Pool::sweep);
        double now = Clock.SYSTEM.now();
        if (!isUrgent && isQuiet && now - lastPass < IDLE_PASS_SECONDS) {
            return null;
        }
        lastPass = now;
        var models = changed.stream().map(reports::update).toList();
        changed.clear();
        return Map.of(
                "models", models,
                "reservations", reports.reservations(),
                "passingBytes", passingBytes,
                "hasFreeCore", workers.scheduler.hasFreeCore());
    }

    private void carryOut(Decisions decisions) {
        usedBytes = decisions.usedBytes;
        budgetBytes = decisions.budgetBytes;
        decisions.workerBytes.forEach((id, bytes) -> workers.find(id).ifPresent(w -> w.setMemory(bytes)));
        decisions.commands.forEach((id, commands) -> registry.withId(id).ifPresent(version -> {
            version.description = commands.isChecked ? null : version.description;
            version.pool.follow(commands);
        }));
        decisions.retire.forEach(id -> workers.find(id).ifPresent(Worker::retire));
        forEach(decisions.start, workers::start);
        decisions.granted.forEach(workers.reservations::grant);
        decisions.tooLarge.forEach((id, why) -> workers.reservations.refuse(id, Reason.TOO_LARGE.because("%s", why)));
        decisions.noRoom.forEach((id, why) -> workers.reservations.refuse(id, Reason.MEMORY_FULL.because("%s", why)));
        forEach(decisions.woken, version -> version.metrics.woken());
        forEach(decisions.evicted, version -> version.metrics.evicted());
    }

    private void forEach(List<String> ids, Consumer<ModelVersion> action) {
        ids.forEach(id -> registry.withId(id).ifPresent(action));
    }
}
