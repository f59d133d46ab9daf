package servekit.front.pools;

import java.util.ArrayList;
import java.util.List;
import servekit.front.pools.Refusal.Reason;

/** Real pools and a real scheduler, with a clock and workers that a test moves by hand. */
final class FakeFleet implements Pool.Metrics {
    static final int QUEUE_SIZE = 6;
    static final int ALLOWANCE = 300; // for bodies of 100 bytes
    static final int TIMEOUT = 10;
    static final int QUARANTINE_SECONDS = 60;

    final Scheduler<Pool> scheduler;
    final Reservations reservations = new Reservations(ALLOWANCE, () -> this.now);
    final List<Pool> urgent = new ArrayList<>();
    double now = 100;
    double alarm = Double.POSITIVE_INFINITY;

    FakeFleet(int cores) {
        scheduler = new Scheduler<>(cores, () -> now, time -> alarm = time);
    }

    Pool pool(int batchSize, double batchDelay) {
        var settings = new Pool.Settings(
                "m", "1", batchSize, batchDelay, QUEUE_SIZE, TIMEOUT, TIMEOUT, QUARANTINE_SECONDS);
        Pool pool = new Pool(settings, this, () -> now, scheduler, reservations, (changed, isUrgent) -> {
            if (isUrgent) {
                urgent.add(changed);
            }
        });
        pool.scale(2, null);
        return pool;
    }

    Worker worker(Pool pool) {
        Worker worker = new Worker(pool);
        pool.workers.add(worker);
        pool.loaded();
        return worker;
    }

    Request send(Pool pool, String body) {
        return send(pool, body, Double.POSITIVE_INFINITY);
    }

    Request send(Pool pool, String body, double deadline) {
        Request request = new Request(body, deadline);
        pool.admit(request);
        return request;
    }

    void advance(double seconds) {
        now += seconds;
        if (now >= alarm) {
            scheduler.dispatch();
        }
    }

    @Override
    public void replied(int status, double seconds) {}

    @Override
    public void refused(Reason reason) {}

    @Override
    public void waited(double seconds) {}

    final class Request extends Call {
        final String body;
        Reason refusal;
        boolean hasLeft;
        boolean namesVersion;

        Request(String body, double deadline) {
            super(now, deadline, body.length(), body.hashCode());
            this.body = body;
        }

        @Override
        protected boolean isForAnyVersion() {
            return !namesVersion;
        }

        @Override
        protected void send(Refusal sent) {
            if (refusal != null) {
                throw new AssertionError(body + " was answered twice");
            }
            refusal = sent.reason;
        }

        @Override
        protected Call copy() {
            return new Request(body, Double.POSITIVE_INFINITY);
        }

        @Override
        protected boolean isDisconnected() {
            return hasLeft;
        }
    }

    final class Worker implements Pool.Worker {
        private final Pool pool;
        private List<Call> calls = List.of();
        private Scheduler.Batch batch;
        int batches;

        Worker(Pool pool) {
            this.pool = pool;
        }

        /** The bodies of the running batch, in one string. */
        String running() {
            return String.join(" ", calls.stream().map(call -> ((Request) call).body).toList());
        }

        void answer() {
            calls.forEach(call -> call.noteOutcome(false, now - batch.since()));
            calls.forEach(call -> pool.replied(call, 200, ((Request) call).body.getBytes(), true));
            calls = List.of();
            pool.finish(batch);
        }

        void pause() {
            pool.pause(calls.get(0), this);
            calls = List.of();
            pool.finish(batch);
        }

        /** Ends the worker in mid-batch, and returns the worker that replaces it. */
        Worker die(boolean isTimeout) {
            pool.workers.remove(this);
            pool.forget(this);
            pool.recover(calls, batch, "killed", isTimeout);
            return worker(pool);
        }

        @Override
        public boolean isReady() {
            return true;
        }

        @Override
        public boolean isBusy() {
            return !calls.isEmpty();
        }

        @Override
        public boolean isEnding() {
            return false;
        }

        @Override
        public void run(List<Call> given, Scheduler.Batch begun) {
            calls = given;
            batch = begun;
            batches++;
        }
    }
}
