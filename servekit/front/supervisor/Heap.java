package servekit.front.supervisor;

import java.util.concurrent.atomic.AtomicLong;
import servekit.front.pools.Clock;

/** Gives the memory of answered uploads back to the system. By itself the JVM would keep it. */
public final class Heap {
    private static final long SLACK = 24 << 20;
    private static final double COLLECTION_SECONDS = 0.5; // between two, since each is a pause

    public final AtomicLong uploadedBytes = new AtomicLong(); // that all connections hold
    public final AtomicLong unsentBytes = new AtomicLong(); // in direct buffers

    private long own = Runtime.getRuntime().totalMemory(); // the heap's size, less the uploads
    private double lastCollection;

    /** Collects the garbage if there is much. Returns the bytes that will go once clients do. */
    long trim() {
        Runtime runtime = Runtime.getRuntime();
        boolean isSwollen = runtime.totalMemory() - uploadedBytes.get() > own + SLACK;
        if (isSwollen && Clock.SYSTEM.now() - lastCollection > COLLECTION_SECONDS) {
            long uploads = uploadedBytes.get();
            System.gc();
            lastCollection = Clock.SYSTEM.now();
            // With large uploads in it, the heap has spare room in proportion to them.
            own = uploads < SLACK ? runtime.totalMemory() - uploads : own;
        }
        return Math.max(0, runtime.totalMemory() - own) + unsentBytes.get();
    }
}
