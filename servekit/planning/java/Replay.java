package servekit.planning;

import java.util.Arrays;
import java.util.PriorityQueue;
import java.util.Random;
import servekit.front.pools.Scheduler;

/**
 * Estimates latencies for a model that is too quiet to get many requests in a simulation. It
 * records how fast one more task would have run, and replays the model's requests over that record.
 */
final class Replay {
    private static final double STEP = 0.004;
    private static final int MAX_STEPS = 100_000;
    private static final int FEWEST_REQUESTS = 1500;
    private static final int MOST_REQUESTS = 30_000; // for a model that waits for itself

    private final double kernelWeight;
    private final double[] progress = new double[MAX_STEPS]; // seconds of work, by each step's start
    private int steps = 1;
    private double elapsed;
    private double done;

    Replay(double kernelWeight) {
        this.kernelWeight = kernelWeight;
    }

    void observe(Cores cores, double seconds) {
        double speed = cores.speedOfAnother(kernelWeight);
        for (; steps < MAX_STEPS && steps * STEP <= elapsed + seconds; steps++) {
            progress[steps] = done + (steps * STEP - elapsed) * speed;
        }
        elapsed += seconds;
        done += seconds * speed;
    }

    /** `idleLimit` is how long a model stays awake with no request. */
    double[] latencies(Scenario.Spec spec, int workers, double idleLimit, Random random) {
        PriorityQueue<Double> freeAt = new PriorityQueue<>();
        for (int count = 0; count < workers; count++) {
            freeAt.add(0.0);
        }
        double busy = Math.min(1, spec.rate() * spec.requestSeconds() / workers);
        double[] latencies = new double[Math.max(FEWEST_REQUESTS, (int) (busy * MOST_REQUESTS))];
        double arrived = 0;
        for (int index = 0; index < latencies.length; index++) {
            double gap = random.nextExponential() / spec.rate();
            arrived += gap;
            double work = spec.drawBatch(1, random) + spec.frontSeconds();
            work += gap > idleLimit && !spec.isPinned() ? spec.wakeSeconds() : 0;
            double due = Scheduler.due(arrived, 1, spec.batchSize(), spec.batchDelay());
            double end = end(Math.max(Math.max(arrived, due), freeAt.remove()), work);
            freeAt.add(end);
            latencies[index] = end - arrived;
        }
        return latencies;
    }

    /** The record repeats without end. */
    private double end(double start, double work) {
        double length = (steps - 1) * STEP;
        double place = Math.min(start % length / STEP, steps - 1.000001);
        int step = (int) place;
        double goal = progress[step] + (place - step) * (progress[step + 1] - progress[step]) + work;
        double laps = Math.floor(goal / progress[steps - 1]);
        goal -= laps * progress[steps - 1];
        int found = Arrays.binarySearch(progress, 0, steps, goal);
        int last = Math.max(0, Math.min(found >= 0 ? found : -found - 2, steps - 2));
        double reached = last + (goal - progress[last]) / (progress[last + 1] - progress[last]);
        return start + laps * length + (reached - place) * STEP;
    }
}
