package servekit.front.pools;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.util.List;
import org.junit.Test;

public class SchedulerTest {
    private final FakeFleet fleet = new FakeFleet(1);
    private final Pool first = fleet.pool(1, 0);
    private final Pool second = fleet.pool(1, 0);
    private final FakeFleet.Worker ofFirst = fleet.worker(first);
    private final FakeFleet.Worker ofSecond = fleet.worker(second);

    @Test
    public void aLoneModelUsesAllOfItsWorkers() {
        var extra = fleet.worker(first);
        fleet.send(first, "a");
        fleet.send(first, "b");
        assertEquals(List.of("a", "b"), List.of(ofFirst.running(), extra.running()));
    }

    @Test
    public void floodedModelsShareTheCoreByTimeAndNotByBatches() {
        flood(30, 10);
        assertEquals(3, (double) ofSecond.batches / ofFirst.batches, 0.1);
    }

    @Test
    public void aModelOfTwiceTheWeightGetsTwiceTheTime() {
        var commands = new ScalingCommands();
        commands.weight = 2;
        first.follow(commands);
        flood(10, 10);
        assertEquals(2, (double) ofFirst.batches / ofSecond.batches, 0.1);
    }

    @Test
    public void aQuietModelDoesNotWaitForABusyModelsBatch() {
        fleet.send(first, "long");
        fleet.advance(0.5);
        fleet.send(second, "quick");
        assertEquals("quick", ofSecond.running());
    }

    @Test
    public void aModelThatHasHadItsShareWaitsForTheCore() {
        fleet.send(second, "earlier");
        fleet.advance(1);
        ofSecond.answer();
        fleet.send(first, "a");
        fleet.advance(0.1);
        fleet.send(second, "b");
        assertFalse(ofSecond.isBusy());
        ofFirst.answer();
        assertTrue(ofSecond.isBusy());
    }

    @Test
    public void aBatchHoldsACoreForEachOfItsThreads() {
        var wide = new FakeFleet(4);
        Pool pool = wide.pool(1, 0);
        var commands = new ScalingCommands();
        commands.threads = 3;
        pool.follow(commands);
        var worker = wide.worker(pool);
        wide.send(pool, "a");
        assertEquals(1, wide.scheduler.freeCores());
        worker.answer();
        assertEquals(4, wide.scheduler.freeCores());
    }

    /** Keeps both queues full for a minute. The batches take these numbers of milliseconds. */
    private void flood(int... milliseconds) {
        var workers = List.of(ofFirst, ofSecond);
        int[] spent = new int[2];
        for (int tick = 0; tick < 60_000; tick++) {
            fleet.send(first, "a");
            fleet.send(second, "b");
            var busy = workers.stream().filter(FakeFleet.Worker::isBusy).toList();
            fleet.advance(0.001);
            for (var worker : busy) {
                int at = workers.indexOf(worker);
                if (++spent[at] == milliseconds[at]) {
                    spent[at] = 0;
                    worker.answer();
                }
            }
        }
    }
}
