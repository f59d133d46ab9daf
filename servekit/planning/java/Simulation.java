package servekit.planning;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import servekit.front.pools.Scheduler;

/**
 * Simulates one machine for each line of input. The front's own Scheduler picks the batches, and
 * the supervisor's own policy, at the other end of the pipe, starts and ends the workers.
 */
final class Simulation {
    private static final Gson JSON = new GsonBuilder().serializeSpecialFloatingPointValues().create();
    private static final BufferedReader INPUT =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    private static final double TICK_SECONDS = 0.1; // the supervisor's
    // While no model is short of workers, a scaling pass can only give some back, so most are skipped.
    private static final double CALM_PASS_SECONDS = 5;
    private static final double SHORTEST_SECONDS = 20;
    private static final int ENOUGH_SAMPLES = 500;

    private record StateUpdate(double now, boolean hasFreeCore, List<SimulatedPool.Update> models) {}

    private record Decisions(List<Integer> start, List<String> retire, List<Integer> evicted) {}

    private record Outcome(double[] p99, double busyCores, double wakeRate) {}

    private record Arrival(SimulatedPool pool, double at) {}

    final Scenario scenario;
    final Cores cores;
    final Scheduler<SimulatedPool> scheduler;
    double now;
    boolean isUrgent;

    private final List<SimulatedPool> pools = new ArrayList<>();
    private final Map<Double, Replay> replayByWeight = new HashMap<>();
    private final Replay[] replays;
    private final Deque<Arrival> inFront = new ArrayDeque<>();
    private final Random random;
    private final double[] summedRates;
    private final double leastWeight;
    private double alarm = Double.POSITIVE_INFINITY;
    private double lastPass;
    private int busyFrontThreads;
    private int passes;
    private int evictions;
    private double idleAtEvictions;
    private double coreSeconds;

    private Simulation(Scenario scenario) {
        this.scenario = scenario;
        cores = new Cores(scenario.cores());
        scheduler = new Scheduler<>(scenario.cores(), () -> now, due -> alarm = due);
        random = new Random(scenario.seed());
        for (Scenario.Spec spec : scenario.models()) {
            pools.add(new SimulatedPool(this, pools.size(), spec, new Random(random.nextLong())));
            replayByWeight.computeIfAbsent(spec.kernelWeight(), Replay::new);
        }
        replays = replayByWeight.values().toArray(Replay[]::new);
        summedRates = scenario.models().stream().mapToDouble(Scenario.Spec::rate).toArray();
        leastWeight = pools.stream().mapToDouble(SimulatedPool::weight).min().orElseThrow();
        Arrays.parallelPrefix(summedRates, Double::sum);
    }

    public static void main(String[] arguments) throws IOException {
        for (String line; (line = INPUT.readLine()) != null; ) {
            Outcome outcome = new Simulation(JSON.fromJson(line, Scenario.class)).run();
            System.out.println("outcome " + JSON.toJson(outcome));
        }
    }

    private Outcome run() throws IOException {
        double rate = summedRates[summedRates.length - 1];
        double arrival = random.nextExponential() / rate;
        double tick = TICK_SECONDS;
        while (!isOver()) {
            double taskEnd = now + cores.secondsToNextEnd();
            advanceTo(Math.min(Math.min(arrival, tick), Math.min(taskEnd, alarm)));
            if (now == taskEnd) {
                cores.endNext();
            } else if (now == alarm) {
                scheduler.dispatch();
            } else if (now == arrival) {
                int found = Arrays.binarySearch(summedRates, random.nextDouble() * rate);
                receive(pools.get(found >= 0 ? found : -found - 1));
                arrival += random.nextExponential() / rate;
            } else {
                tick += TICK_SECONDS;
                isUrgent |= needsPass();
            }
            if (isUrgent) {
                runPass();
            }
        }
        double measured = now - scenario.warmUp();
        double[] p99 = pools.stream().mapToDouble(this::p99).toArray();
        return new Outcome(p99, coreSeconds / measured, evictions / measured);
    }

    private boolean isOver() {
        double measured = now - scenario.warmUp();
        return measured > scenario.seconds()
                || passes > scenario.maxPasses() && measured > SHORTEST_SECONDS;
    }

    private void advanceTo(double time) {
        if (now >= scenario.warmUp()) {
            coreSeconds += (time - now) * cores.busy();
            for (Replay replay : replays) {
                replay.observe(cores, time - now);
            }
        }
        cores.advance(time - now);
        now = time;
    }

    /** The JVM's work for a request comes before its place in the queue. */
    private void receive(SimulatedPool pool) {
        inFront.add(new Arrival(pool, now));
        if (busyFrontThreads < scenario.cores()) {
            admitNext();
        }
    }

    private void admitNext() {
        Arrival arrival = inFront.remove();
        busyFrontThreads++;
        cores.start(arrival.pool.spec.frontSeconds(), 1, 1, () -> {
            busyFrontThreads--;
            if (!inFront.isEmpty()) {
                admitNext();
            }
            arrival.pool.admit(arrival.at);
        });
    }

    /** Notes the backlogs, and says whether the policy may have anything to decide at this tick. */
    private boolean needsPass() {
        boolean isNeeded = false;
        boolean hasSpareWorkers = !scenario.isRoomy();
        for (SimulatedPool pool : pools) {
            hasSpareWorkers |= pool.workers.size() > pool.spec.workers();
            isNeeded |= pool.queued() > 0 && pool.isAsleep();
            double mostOwed = scenario.cores() * pool.weight() / (pool.weight() + leastWeight);
            boolean isShort = pool.isShortOfWorkers();
            if (!(isShort && (scheduler.hasFreeCore() || pool.workers.size() < mostOwed))) {
                pool.backlogSince = null;
            } else if (pool.backlogSince == null) {
                pool.backlogSince = now;
            } else if (now - pool.backlogSince >= scenario.backlogSeconds()) {
                isNeeded = pool.hasChanged = true;
            }
        }
        return isNeeded || hasSpareWorkers && now - lastPass > CALM_PASS_SECONDS;
    }

    private void runPass() throws IOException {
        List<SimulatedPool.Update> updates = new ArrayList<>();
        for (SimulatedPool pool : pools) {
            // With memory to spare, the policy has nothing to decide for the other models.
            boolean isRestless = pool.workers.size() > pool.spec.workers() || !pool.hasIdleWorker();
            if (scenario.isRoomy() ? isRestless : pool.hasChanged) {
                updates.add(pool.update());
            }
            if (pool.backlogSince != null && now - pool.backlogSince >= scenario.backlogSeconds()) {
                pool.backlogSince = null;
                pool.hasChanged = true;
            }
        }
        isUrgent = false;
        lastPass = now;
        if (updates.isEmpty()) {
            return;
        }
        passes++;
        System.out.println("update " + JSON.toJson(new StateUpdate(now, scheduler.hasFreeCore(), updates)));
        Decisions decisions = JSON.fromJson(INPUT.readLine(), Decisions.class);
        for (int index : now >= scenario.warmUp() ? decisions.evicted : List.<Integer>of()) {
            evictions++;
            idleAtEvictions += now - pools.get(index).lastUsed;
        }
        decisions.retire.forEach(id -> pools.get(Integer.parseInt(id.split("-")[0])).retire(id));
        decisions.start.forEach(index -> pools.get(index).startWorker());
    }

    private double p99(SimulatedPool pool) {
        pool.finish();
        double[] latencies = pool.latencies.build().toArray();
        if (latencies.length < ENOUGH_SAMPLES) {
            boolean doSomeSleep = pools.stream().anyMatch(SimulatedPool::isAsleep);
            double idleLimit = doSomeSleep ? now : Double.POSITIVE_INFINITY;
            idleLimit = evictions > 0 ? idleAtEvictions / evictions : idleLimit;
            Replay replay = replayByWeight.get(pool.spec.kernelWeight());
            latencies = replay.latencies(pool.spec, pool.mostWorkers, idleLimit, random);
        }
        Arrays.sort(latencies);
        return latencies[(int) Math.ceil(0.99 * latencies.length) - 1];
    }
}
