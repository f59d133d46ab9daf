package servekit.front.pools;

/** Counts the requests that have had no full reply yet. */
public final class InFlight {
    private int count;
    private double lastEnd;

    public synchronized void enter() {
        count++;
    }

    public synchronized void leave() {
        count--;
        lastEnd = Clock.SYSTEM.now();
    }

    public synchronized double quietSeconds() {
        return count > 0 ? 0 : Clock.SYSTEM.now() - lastEnd;
    }
}
