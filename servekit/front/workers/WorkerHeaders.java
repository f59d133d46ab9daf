package servekit.front.workers;

import java.util.Map;
import org.pytorch.serve.util.messages.RequestInput;
import servekit.front.pools.Clock;

/** The headers that the front adds to a worker's requests and replies, and reads from them. */
final class WorkerHeaders {
    // runtime/torchserve/worker.py writes these three, and reads the allowance.
    static final String NEEDS = "servekit-needs";
    static final String PAUSED = "servekit-paused";
    static final String ANSWERS = "servekit-answers";
    private static final String ALLOWANCE = "servekit-allowance";
    private static final String TIMING = "Server-Timing";

    private WorkerHeaders() {}

    /** The call's request with its memory allowance. A paused call is resumed with no body. */
    static RequestInput requestFor(JobCall call, ModelVersion version) {
        long allowance = version.pool.allowanceOf(call);
        if (call.pausedOn != null) {
            RequestInput resumption = new RequestInput(call.job.getJobId());
            resumption.updateHeaders(ALLOWANCE, allowance + ";resumed");
            return resumption;
        }
        Map<String, String> headers = call.job.getPayload().getHeaders();
        headers.keySet().removeIf(ALLOWANCE::equalsIgnoreCase);
        if (version.isOurs) {
            headers.put(ALLOWANCE, allowance + (call.reservation == null ? "" : ";reserved"));
        }
        return call.job.getPayload();
    }

    /** Adds the call's time in the queue and in the worker to a reply's headers. */
    static void addTiming(Map<String, String> headers, JobCall call, int batchSize) {
        String own = headers.getOrDefault(TIMING, "batch;desc=" + batchSize);
        double queued = tenthsOfMs(call.began - call.arrived);
        double ran = tenthsOfMs(Clock.SYSTEM.now() - call.began);
        headers.put(TIMING, own + ", queue;dur=" + queued + ", in-worker;dur=" + ran);
    }

    private static double tenthsOfMs(double seconds) {
        return Math.round(seconds * 1e4) / 10.0;
    }
}
