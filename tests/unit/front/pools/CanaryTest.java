package servekit.front.pools;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.util.List;
import java.util.Random;
import org.junit.Test;

public class CanaryTest {
    private final FakeFleet fleet = new FakeFleet(2);
    private final Pool live = fleet.pool(1, 0);
    private final Pool candidate = fleet.pool(1, 0);
    private final FakeFleet.Worker ofLive = fleet.worker(live);
    private final FakeFleet.Worker ofCandidate = fleet.worker(candidate);
    private final Random random = new Random(1);

    @Test
    public void theNewVersionGetsItsShareAndEveryBatchIsATrial() {
        renew(0.2);
        for (int count = 0; count < 2000; count++) {
            fleet.send(live, "a");
            (ofLive.isBusy() ? ofLive : ofCandidate).answer();
        }
        List<Canary.Trial> trials = renew(0.2);
        assertEquals(2000, trials.size());
        assertEquals(ofCandidate.batches, trials.stream().filter(each -> each.isNew).count());
        assertEquals(400, ofCandidate.batches, 60);
    }

    @Test
    public void aRequestThatNamesItsVersionStaysWithIt() {
        renew(1);
        var request = fleet.new Request("a", Double.POSITIVE_INFINITY);
        request.namesVersion = true;
        live.admit(request);
        assertEquals("a", ofLive.running());
    }

    @Test
    public void aNewVersionThatFallsBehindGetsNothingMore() {
        renew(1);
        List.of("a", "b", "c").forEach(body -> fleet.send(live, body));
        assertEquals(List.of("a", "c"), List.of(ofCandidate.running(), ofLive.running()));
    }

    @Test
    public void aTrialIsReportedOnlyOnceItHasEndedAndARefusalIsAFailure() {
        renew(1);
        fleet.send(live, "a");
        assertTrue(renew(1).isEmpty());
        ofCandidate.die(true);
        assertEquals(List.of(1), renew(1).stream().map(each -> each.failed).toList());
    }

    @Test
    public void aCanaryThatIsNotRenewedStopsAndItsTrialsAreForgotten() {
        renew(1);
        fleet.send(live, "a");
        ofCandidate.answer();
        fleet.advance(Canary.LEASE_SECONDS + 1);
        fleet.send(live, "b");
        assertEquals("b", ofLive.running());
        assertTrue(renew(1).isEmpty());
    }

    private List<Canary.Trial> renew(double share) {
        return live.setCanary(candidate, share, random);
    }
}
