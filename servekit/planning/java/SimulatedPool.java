package servekit.planning;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.Random;
import java.util.stream.DoubleStream;
import servekit.front.pools.Scheduler;

/** One model's queue and workers in a simulation. */
final class SimulatedPool implements Scheduler.Model {
    /** These fields and those of Update are the ones in messages.py. */
    static final class Worker {
        String id;
        final int pid = -1;
        boolean isLoaded;
        boolean isBusy;
        boolean isEnding;
        double started;
        double lastUsed;
    }

    record Update(
            String id,
            int queued,
            Double waitingSince,
            Double backlogSince,
            double lastUsed,
            List<Worker> workers) {}

    final Scenario.Spec spec;
    final List<Worker> workers = new ArrayList<>();
    final DoubleStream.Builder latencies = DoubleStream.builder();
    double lastUsed;
    int mostWorkers = 1;
    boolean hasChanged = true;
    Double backlogSince; // as the supervisor would have seen at its ticks

    private final Simulation simulation;
    private final int index;
    private final Random random;
    private final Deque<Double> queue = new ArrayDeque<>();
    private int workerCount;

    SimulatedPool(Simulation simulation, int index, Scenario.Spec spec, Random random) {
        this.simulation = simulation;
        this.index = index;
        this.spec = spec;
        this.random = random;
        for (int count = 0; count < spec.workers(); count++) {
            addWorker().isLoaded = true;
        }
    }

    void admit(double arrived) {
        if (queue.size() >= spec.queueSize()) {
            record(arrived, Double.POSITIVE_INFINITY);
            return;
        }
        lastUsed = simulation.now;
        queue.add(arrived);
        changed(isAsleep());
    }

    void startWorker() {
        Worker worker = addWorker();
        hasChanged = true;
        simulation.cores.start(spec.wakeSeconds(), 1, spec.kernelWeight(), () -> {
            worker.isLoaded = true;
            release(worker, true);
        });
    }

    void retire(String id) {
        Worker worker = workers.stream().filter(each -> each.id.equals(id)).findAny().orElseThrow();
        worker.isEnding = true;
        if (!worker.isBusy) {
            release(worker, true);
        }
    }

    boolean isAsleep() {
        for (Worker worker : workers) {
            if (!worker.isEnding) {
                return false;
            }
        }
        return true;
    }

    /** Whether requests wait that another worker might take. */
    boolean isShortOfWorkers() {
        return !queue.isEmpty()
                && workers.size() < spec.limit()
                && workers.stream().allMatch(each -> each.isBusy);
    }

    Update update() {
        hasChanged = false;
        return new Update(
                String.valueOf(index), queue.size(), queue.peek(), backlogSince, lastUsed, workers);
    }

    /** Counts the requests that still wait, by how long they have waited so far. */
    void finish() {
        queue.forEach(arrived -> record(arrived, simulation.now - arrived));
    }

    @Override
    public int queued() {
        return queue.size();
    }

    @Override
    public double nextBatchDue() {
        return Scheduler.due(queue.peek(), queue.size(), spec.batchSize(), spec.batchDelay());
    }

    @Override
    public boolean hasIdleWorker() {
        return idleWorker() != null;
    }

    @Override
    public double weight() {
        return spec.weight();
    }

    @Override
    public int threads() {
        return spec.threads();
    }

    @Override
    public void runNextBatch() {
        double[] arrivals = new double[Math.min(queue.size(), spec.batchSize())];
        for (int place = 0; place < arrivals.length; place++) {
            arrivals[place] = queue.remove();
        }
        Worker worker = idleWorker();
        worker.isBusy = true;
        hasChanged = true;
        Scheduler.Batch batch = simulation.scheduler.began(this);
        double seconds = spec.drawBatch(arrivals.length, random);
        simulation.cores.start(seconds, spec.parallelism(), spec.kernelWeight(), () -> {
            for (double arrived : arrivals) {
                record(arrived, simulation.now - arrived);
            }
            lastUsed = simulation.now;
            simulation.scheduler.ended(batch);
            release(worker, worker.isEnding);
        });
    }

    private Worker idleWorker() {
        for (Worker worker : workers) {
            if (worker.isLoaded && !worker.isBusy && !worker.isEnding) {
                return worker;
            }
        }
        return null;
    }

    private Worker addWorker() {
        Worker worker = new Worker();
        worker.id = index + "-" + workerCount++;
        worker.started = worker.lastUsed = simulation.now;
        workers.add(worker);
        mostWorkers = Math.max(mostWorkers, workers.size());
        return worker;
    }

    private void release(Worker worker, boolean isUrgent) {
        worker.isBusy = false;
        worker.lastUsed = simulation.now;
        if (worker.isEnding) {
            workers.remove(worker);
        }
        changed(isUrgent);
    }

    private void changed(boolean isUrgent) {
        hasChanged = true;
        simulation.isUrgent |= isUrgent;
        simulation.scheduler.offer(this);
    }

    private void record(double arrived, double latency) {
        if (arrived >= simulation.scenario.warmUp()) {
            latencies.add(latency);
        }
    }
}
