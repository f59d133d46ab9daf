package servekit.front.pools;

import java.util.HashMap;
import java.util.Map;
import servekit.front.pools.Refusal.Reason;

/** The bodies that lately ended one of a model's workers, and that are refused for a while. */
final class Quarantine {
    private final int seconds;
    private final Map<Long, Double> endsByChecksum = new HashMap<>();

    Quarantine(int seconds) {
        this.seconds = seconds;
    }

    void add(Call call, double now) {
        endsByChecksum.values().removeIf(end -> end < now);
        endsByChecksum.put(call.checksum, now + seconds);
    }

    /** Returns the refusal for a call with such a body, or null. */
    Refusal check(Call call, double now) {
        Double end = endsByChecksum.get(call.checksum);
        if (end == null || end < now) {
            return null;
        }
        return Reason.QUARANTINED.because(
                "A request with this body crashed or hung a worker, so it is refused for another"
                        + " %.0f s. See `servekit logs`.",
                Math.ceil(end - now));
    }
}
