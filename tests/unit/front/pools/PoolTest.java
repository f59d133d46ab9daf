package servekit.front.pools;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import java.util.ArrayList;
import java.util.List;
import org.junit.Test;
import servekit.front.pools.Refusal.Reason;

public class PoolTest {
    private final FakeFleet fleet = new FakeFleet(2);
    private final Pool pool = fleet.pool(3, 0.05);
    private final List<Boolean> scaled = new ArrayList<>();

    @Test
    public void aBatchRunsWhenItIsFullOrItsDelayHasPassed() {
        var worker = fleet.worker(pool);
        fleet.send(pool, "a");
        fleet.advance(0.04);
        fleet.send(pool, "b");
        assertEquals("", worker.running());
        fleet.advance(0.02);
        assertEquals("a b", worker.running());
        worker.answer();
        sendAll("c", "d", "e", "f");
        assertEquals("c d e", worker.running());
    }

    @Test
    public void aRequestForASleepingModelIsUrgentAndWaitsForItsWorker() {
        var request = fleet.send(pool, "a");
        assertEquals(List.of(pool), fleet.urgent);
        fleet.advance(3);
        assertEquals("a", fleet.worker(pool).running());
        assertNull(request.refusal);
    }

    @Test
    public void aFullQueueRefusesUnlessAClientInItHasLeft() {
        var first = fleet.send(pool, "first");
        sendAll("2", "3", "4", "5", "6");
        assertEquals(Reason.QUEUE_FULL, fleet.send(pool, "7").refusal);
        first.hasLeft = true;
        assertNull(fleet.send(pool, "8").refusal);
        assertEquals(Reason.DISCONNECTED, first.refusal);
    }

    @Test
    public void aRequestPastItsDeadlineIsNotRun() {
        var late = fleet.send(pool, "late", fleet.now + 1);
        fleet.send(pool, "patient");
        fleet.advance(2);
        assertEquals("patient", fleet.worker(pool).running());
        assertEquals(Reason.DEADLINE, late.refusal);
    }

    @Test
    public void afterACrashEachRequestRunsAloneAndOnlyTheCulpritIsRefused() {
        var worker = fleet.worker(pool);
        var innocent = fleet.send(pool, "innocent");
        var culprit = fleet.send(pool, "culprit");
        sendAll("other", "later");
        worker = worker.die(false);
        assertEquals("innocent", worker.running());
        worker.answer();
        assertEquals("culprit", worker.running());
        assertEquals("other", worker.die(false).running());
        assertNull(innocent.refusal);
        assertEquals(Reason.CRASH, culprit.refusal);
    }

    @Test
    public void aBodyThatHungAWorkerIsRefusedForAWhile() {
        var hanging = fleet.send(pool, "hang");
        fleet.advance(1);
        fleet.worker(pool).die(true);
        assertEquals(Reason.TIMEOUT, hanging.refusal);
        fleet.advance(FakeFleet.QUARANTINE_SECONDS - 1);
        assertEquals(Reason.QUARANTINED, fleet.send(pool, "hang").refusal);
        assertNull(fleet.send(pool, "another").refusal);
        fleet.advance(2);
        assertNull(fleet.send(pool, "hang").refusal);
    }

    @Test
    public void aRequestWhoseReplyHasBegunIsNotRunAgain() {
        var streaming = fleet.send(pool, "a");
        fleet.advance(1);
        var worker = fleet.worker(pool);
        streaming.isStreaming = true;
        assertEquals("", worker.die(false).running());
        assertEquals(Reason.CRASH, streaming.refusal);
    }

    @Test
    public void aModelThatNeverGetsAWorkerAnswersInTheEnd() {
        var request = fleet.send(pool, "a");
        fleet.advance(4 * FakeFleet.TIMEOUT - 1);
        pool.sweep();
        assertNull(request.refusal);
        fleet.advance(2);
        pool.sweep();
        assertEquals(Reason.UNAVAILABLE, request.refusal);
    }

    @Test
    public void aFailureFromTheSupervisorAnswersWaitingAndNewRequests() {
        var waiting = fleet.send(pool, "a");
        var commands = new ScalingCommands();
        commands.failure = "It can't fit.";
        pool.follow(commands);
        assertEquals(Reason.UNAVAILABLE, waiting.refusal);
        assertEquals(Reason.UNAVAILABLE, fleet.send(pool, "b").refusal);
    }

    @Test
    public void scalingIsDoneOnceEveryWorkerHasLoaded() {
        pool.scale(2, scaled::add);
        fleet.worker(pool);
        assertEquals(List.of(), scaled);
        fleet.worker(pool);
        pool.sweep();
        assertEquals(List.of(true), scaled);
    }

    @Test
    public void scalingFailsWithTheFirstFailedLoad() {
        pool.scale(2, scaled::add);
        pool.failedToLoad("ImportError");
        pool.changed(true);
        assertEquals(List.of(false), scaled);
    }

    @Test
    public void scalingToZeroRefusesNewRequestsAndRunsTheAcceptedOnes() {
        var worker = fleet.worker(pool);
        sendAll("a", "b", "c", "d");
        pool.scale(0, scaled::add);
        assertEquals(Reason.NO_WORKERS, fleet.send(pool, "e").refusal);
        fleet.advance(1);
        worker.answer();
        assertEquals("d", worker.running());
        worker.answer();
        assertEquals(List.of(), scaled);
        pool.workers.remove(worker);
        pool.changed(false);
        assertEquals(List.of(true), scaled);
    }

    @Test
    public void smallRequestsPassOneThatWaitsForMemoryWhichThenRunsAlone() {
        var worker = fleet.worker(pool);
        var large = fleet.send(pool, "x".repeat(101));
        sendAll("a", "b", "c", "d");
        assertEquals("a b c", worker.running());
        fleet.reservations.grant(large.reservation.id, large.reservation.needed);
        sendAll("e");
        fleet.advance(1);
        worker.answer();
        assertEquals("d", worker.running());
        worker.answer();
        assertEquals(large.body, worker.running());
    }

    @Test
    public void aClientThatLeavesGivesUpItsReservation() {
        var large = fleet.send(pool, "x".repeat(101));
        assertEquals(1, fleet.reservations.open().size());
        large.hasLeft = true;
        pool.sweep();
        assertEquals(0, fleet.reservations.open().size());
    }

    @Test
    public void aBatchsBodiesStayWithinTheAllowance() {
        sendAll("x".repeat(60), "y".repeat(60), "z");
        assertEquals("x".repeat(60), fleet.worker(pool).running());
    }

    @Test
    public void aPausedCallLetsOthersPassAndGoesOnOnItsOwnWorker() {
        var first = fleet.worker(pool);
        var clip = reserved("x");
        var another = reserved("y");
        sendAll("a", "b", "c");
        first.pause();
        assertEquals("a b c", first.running());
        var second = fleet.worker(pool);
        assertEquals(another.body, second.running());
        second.answer();
        assertEquals("", second.running());
        clip.hasLeft = true; // only its worker can free what it holds
        first.answer();
        assertEquals(clip.body, first.running());
    }

    @Test
    public void aPausedCallBeginsAgainIfItsWorkerDies() {
        var worker = fleet.worker(pool);
        var clip = reserved("x");
        sendAll("a", "b", "c");
        worker.pause();
        worker = worker.die(false);
        List.of(worker, worker, worker).forEach(FakeFleet.Worker::answer);
        assertEquals(clip.body, worker.running());
        assertEquals(null, clip.pausedOn);
    }

    private FakeFleet.Request reserved(String letter) {
        var large = fleet.send(pool, letter.repeat(101));
        fleet.reservations.grant(large.reservation.id, large.reservation.needed);
        return large;
    }

    private void sendAll(String... bodies) {
        List.of(bodies).forEach(body -> fleet.send(pool, body));
    }
}
