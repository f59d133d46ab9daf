package servekit.front.pools;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;

import java.util.List;
import java.util.Random;
import org.junit.Before;
import org.junit.Test;

public class ShadowTest {
    private final FakeFleet fleet = new FakeFleet(2);
    private final Pool live = fleet.pool(1, 0);
    private final Pool candidate = fleet.pool(1, 0);
    private final FakeFleet.Worker first = fleet.worker(live);
    private final FakeFleet.Worker second = fleet.worker(live);
    private final FakeFleet.Worker ofCandidate = fleet.worker(candidate);

    @Before
    public void start() {
        renew();
    }

    @Test
    public void aCopyRunsAfterTheLiveReplyAndNoRequestWaitsForIt() {
        fleet.send(live, "a");
        assertFalse(ofCandidate.isBusy());
        first.answer();
        List.of("b", "c").forEach(body -> fleet.send(live, body));
        assertEquals(List.of("a", "b", "c"), List.of(ofCandidate.running(), first.running(), second.running()));
        ofCandidate.answer();
        Shadow.Pair pair = renew().pairs.get(0);
        assertEquals(List.of("a", "a"), List.of(pair.live, pair.candidate));
    }

    @Test
    public void copiesAreDroppedWhileTheCoresAreBusy() {
        fleet.send(live, "a");
        for (int count = 0; count < 20; count++) {
            fleet.send(live, "b");
            second.answer();
        }
        assertEquals(List.of(0, 20 - Shadow.BACKLOG), List.of(ofCandidate.batches, renew().dropped));
    }

    @Test
    public void aCrashOnACopyIsReportedAndTheShadowGoesOn() {
        fleet.send(live, "a");
        first.answer();
        FakeFleet.Worker replacement = ofCandidate.die(false).die(false);
        assertEquals(500, renew().pairs.get(0).status);
        fleet.send(live, "b");
        first.answer();
        assertEquals("b", replacement.running());
    }

    @Test
    public void aShadowThatIsNotRenewedStops() {
        fleet.advance(Canary.LEASE_SECONDS + 1);
        fleet.send(live, "a");
        first.answer();
        assertEquals(0, ofCandidate.batches);
    }

    private Shadow.Report renew() {
        return live.setShadow(candidate, 1, new Random(1));
    }
}
