package servekit.planning;

import java.util.ArrayList;
import java.util.List;

/** Simulated cores, which the kernel shares among running tasks by their weights. */
final class Cores {
    private static final class Task {
        double left; // seconds, at full speed
        double width; // the cores that it can use
        double weight;
        double speed;
        Runnable then;
    }

    private final int count;
    private final List<Task> tasks = new ArrayList<>();
    private double width;
    private double weight;

    Cores(int count) {
        this.count = count;
    }

    void start(double seconds, double width, double weight, Runnable then) {
        Task task = new Task();
        task.left = seconds;
        task.width = width;
        task.weight = weight;
        task.then = then;
        tasks.add(task);
        share();
    }

    double busy() {
        return Math.min(count, width);
    }

    /** The speed that one more task of one thread would get. */
    double speedOfAnother(double ownWeight) {
        return Math.min(1, Math.max(count - width, count * ownWeight / (weight + ownWeight)));
    }

    double secondsToNextEnd() {
        double soonest = Double.POSITIVE_INFINITY;
        for (Task task : tasks) {
            soonest = Math.min(soonest, task.left / task.speed);
        }
        return Math.max(0, soonest);
    }

    void advance(double seconds) {
        for (Task task : tasks) {
            task.left -= seconds * task.speed;
        }
    }

    void endNext() {
        Task first = tasks.get(0);
        for (Task task : tasks) {
            first = task.left / task.speed < first.left / first.speed ? task : first;
        }
        tasks.remove(first);
        share();
        first.then.run();
    }

    /** What a task at full speed can't use goes to the others. */
    private void share() {
        width = weight = 0;
        for (Task task : tasks) {
            width += task.width;
            weight += task.width * task.weight;
            task.speed = 0;
        }
        double free = count;
        double competing = weight;
        for (boolean isSettled = false; !isSettled; ) {
            isSettled = true;
            for (Task task : tasks) {
                if (task.speed < 1) {
                    task.speed = width <= count ? 1 : Math.min(1, free * task.weight / competing);
                    if (task.speed == 1) {
                        free -= task.width;
                        competing -= task.width * task.weight;
                        isSettled = false;
                    }
                }
            }
        }
    }
}
