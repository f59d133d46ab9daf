package servekit.front.pools;

import servekit.front.pools.Refusal.Reason;

/** A request for a model, from its place in the queue to its reply. */
public abstract class Call {
    private static final int COPIES = 3;

    public final double arrived;
    public double began; // when a worker got it
    public boolean isStreaming; // part of its reply has gone out
    public Reservations.Reservation reservation; // null for a call that fits a batch's allowance

    public Pool.Worker pausedOn; // the worker that has begun this call, and must finish it

    final long bodyCost; // the bytes that the body's copies take on their way into a handler
    final long checksum; // of the body, by which the quarantine knows a repeat
    boolean isRerun; // a worker died with it, so it now runs alone
    Canary.Trial trial; // null unless a canary is waiting for its outcome
    Shadow shadow; // that made this call, or null for a client's

    private final double deadline;

    protected Call(double arrived, double deadline, long size, long checksum) {
        this.arrived = arrived;
        this.deadline = deadline;
        bodyCost = COPIES * size;
        this.checksum = checksum;
    }

    /** Whether this is a prediction that names no version, so that a canary may take it. */
    protected abstract boolean isForAnyVersion();

    protected abstract void send(Refusal refusal);

    /** The same request, with no client and no deadline. */
    protected abstract Call copy();

    public final boolean isCopy() {
        return shadow != null;
    }

    protected boolean isDisconnected() {
        return false;
    }

    /** Called when a canary gives the call to another version's pool. */
    protected void movedTo(Pool pool) {}

    /** Tells a canary, if there is one, how the call ended. */
    public final void noteOutcome(boolean hasFailed, double secondsInWorker) {
        if (trial != null) {
            trial.count(hasFailed, secondsInWorker);
            trial = null;
        }
    }

    final boolean runsAlone() {
        return isRerun || reservation != null;
    }

    /** Returns why nobody wants the answer any more, or null if somebody does. */
    final Refusal abandonment(double now) {
        if (isDisconnected()) {
            return Reason.DISCONNECTED.because("The client closed the connection.");
        }
        if (now > deadline) {
            return Reason.DEADLINE.because(
                    "The request's deadline passed before a worker was free, so it was not run.");
        }
        return null;
    }
}
