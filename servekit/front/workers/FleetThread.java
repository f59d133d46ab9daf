package servekit.front.workers;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.slf4j.LoggerFactory;

/**
 * The one thread that owns the pools, the workers and the scheduler, so that they need no locks.
 * Every request passes through it, so it must never wait, copy a body or run TorchServe's code.
 */
public final class FleetThread implements Executor {
    private final ScheduledThreadPoolExecutor executor =
            new ScheduledThreadPoolExecutor(1, task -> daemon("fleet", task));

    public FleetThread() {
        executor.setRemoveOnCancelPolicy(true);
    }

    /** A thread that has not been started, and that does not keep the JVM alive. */
    public static Thread daemon(String name, Runnable task) {
        Thread thread = new Thread(task, name);
        thread.setDaemon(true);
        return thread;
    }

    @Override
    public void execute(Runnable task) {
        runIn(0, task);
    }

    public Future<?> runIn(double seconds, Runnable task) {
        Runnable logged = () -> {
            try {
                task.run();
            } catch (RuntimeException | Error error) {
                LoggerFactory.getLogger(FleetThread.class).error("A task failed", error);
            }
        };
        return executor.schedule(logged, (long) (seconds * 1e9), TimeUnit.NANOSECONDS);
    }

    /** Runs a task on the fleet's thread, and has the calling thread wait for its result. */
    public <T> T ask(Supplier<T> task) {
        return CompletableFuture.supplyAsync(task, this).join();
    }
}
