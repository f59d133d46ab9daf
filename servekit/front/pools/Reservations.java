package servekit.front.pools;

import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.Consumer;

/**
 * The memory that large uploads and calls have asked for. The supervisor grants it, since only the
 * supervisor knows what is free. Only the fleet's thread calls these methods.
 */
public final class Reservations {
    /** supervisor/messages.py explains the fields. */
    public static final class Reservation {
        public final String id;
        public final Pool pool; // null for an upload
        public final long needed;
        public final long wanted;
        public final double since;
        public long granted;
        public String worker;

        private final Consumer<Refusal> whenDecided;

        private Reservation(
                String id, Pool pool, long needed, long wanted, double since, Consumer<Refusal> then) {
            this.id = id;
            this.pool = pool;
            this.needed = needed;
            this.wanted = Math.max(needed, wanted);
            this.since = since;
            whenDecided = then;
        }
    }

    /** The bytes that a batch may take with no reservation. The budget keeps them in hand. */
    public final long allowance;

    private final Clock clock;
    private final Map<String, Reservation> open = new LinkedHashMap<>();
    private Runnable listener = () -> {};
    private long count;

    public Reservations(long allowance, Clock clock) {
        this.allowance = allowance;
        this.clock = clock;
    }

    public void onChange(Runnable changeListener) {
        listener = changeListener;
    }

    /** Oldest first. */
    public Collection<Reservation> open() {
        return open.values();
    }

    /** `whenDecided` gets null once the memory is granted, or else the refusal. */
    public Reservation ask(Pool pool, long needed, long wanted, Consumer<Refusal> whenDecided) {
        String id = String.valueOf(++count);
        open.put(id, new Reservation(id, pool, needed, wanted, clock.now(), whenDecided));
        listener.run();
        return open.get(id);
    }

    public void grant(String id, long bytes) {
        Reservation waiting = open.get(id);
        if (waiting != null && waiting.granted == 0) {
            waiting.granted = bytes;
            waiting.whenDecided.accept(null);
        }
    }

    public void refuse(String id, Refusal refusal) {
        Reservation waiting = open.remove(id);
        if (waiting != null) {
            waiting.whenDecided.accept(refusal);
        }
    }

    /** Takes null too. */
    public void release(Reservation reservation) {
        if (reservation != null && open.remove(reservation.id) != null) {
            listener.run();
        }
    }
}
