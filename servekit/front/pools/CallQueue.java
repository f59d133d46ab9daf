package servekit.front.pools;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.function.Predicate;

/** A model's waiting calls. A batch forms here, so a worker holds only what it is running. */
final class CallQueue {
    private final Deque<Call> calls = new ArrayDeque<>();
    private final int batchSize;
    private final double batchDelay;
    private final long allowance; // for the bodies of one batch
    private volatile int size; // for other threads

    CallQueue(int batchSize, double batchDelay, long allowance) {
        this.allowance = allowance;
        this.batchSize = Math.max(1, batchSize);
        this.batchDelay = batchDelay;
    }

    int size() {
        return size;
    }

    void add(Call call) {
        calls.add(call);
        size = calls.size();
    }

    void addRerun(Call call) {
        call.isRerun = true;
        calls.addFirst(call);
        size = calls.size();
    }

    void removeIf(Predicate<Call> isDone) {
        calls.removeIf(isDone);
        size = calls.size();
    }

    /** When the first call arrived, or null if there is none. */
    Double waitingSince() {
        return calls.isEmpty() ? null : calls.peek().arrived;
    }

    double due() {
        Call first = calls.peek();
        return Scheduler.due(first.arrived, size, first.runsAlone() ? 1 : batchSize, batchDelay);
    }

    boolean has(Predicate<Call> isWanted) {
        return calls.stream().anyMatch(isWanted);
    }

    /**
     * Takes the next batch of the calls that suit a worker, less those that `isDropped` has
     * answered. It may be empty.
     */
    List<Call> takeBatch(Predicate<Call> suits, Predicate<Call> isDropped) {
        List<Call> batch = new ArrayList<>();
        long cost = 0;
        for (var waiting = calls.iterator(); waiting.hasNext() && batch.size() < batchSize; ) {
            Call call = waiting.next();
            if (!suits.test(call)) {
                continue;
            }
            boolean isApart = call.runsAlone() || cost + call.bodyCost > allowance;
            if (!batch.isEmpty() && (isApart || batch.get(0).runsAlone())) {
                break;
            }
            waiting.remove();
            if (!isDropped.test(call)) {
                batch.add(call);
                cost += call.bodyCost;
            }
        }
        size = calls.size();
        return batch;
    }
}
