package servekit.planning;

import java.util.List;
import java.util.Random;

/** One machine and its traffic. simulation.py writes these fields. Times are in seconds. */
record Scenario(
        int cores,
        long seed,
        double warmUp,
        double seconds,
        int maxPasses,
        double backlogSeconds, // the policy ignores a shorter backlog, so it is not asked
        boolean isRoomy, // every worker that may start fits in memory
        List<Spec> models) {

    record Spec(
            double rate,
            int batchSize,
            double batchDelay,
            int queueSize,
            int limit,
            int workers, // at the start
            int threads,
            double weight,
            double kernelWeight,
            boolean isPinned,
            double frontSeconds,
            double wakeSeconds,
            double parallelism, // the cores that a batch keeps busy
            double requestSeconds, // a batch takes this for each mean request,
            double batchSeconds, // and this once
            double[] costs) { // of requests, over their mean

        double drawBatch(int size, Random random) {
            double cost = 0;
            for (int count = 0; count < size; count++) {
                cost += costs[random.nextInt(costs.length)];
            }
            return cost * (requestSeconds + batchSeconds / size);
        }
    }
}
