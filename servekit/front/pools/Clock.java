package servekit.front.pools;

/** A time in seconds. Tests and the planner's simulator bring their own. */
public interface Clock {
    /** The system's monotonic clock, which the supervisor's time.monotonic() reads too. */
    Clock SYSTEM = () -> System.nanoTime() / 1e9;

    double now();
}
