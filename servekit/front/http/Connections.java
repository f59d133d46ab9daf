package servekit.front.http;

import io.netty.channel.Channel;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;

/** Limits what all clients together may hold: open files, and replies that they have not read. */
final class Connections {
    private static final long MOST_UNSENT = Upload.BUDGET / 2;
    private static final int MOST_CONNECTIONS = 10_000; // each takes a few KB

    private record Unsent(long bytes, double bytesASecond) {}

    private final AtomicLong unsentBytes;
    private final long most;
    private final Set<Channel> open = new LinkedHashSet<>();
    private final Set<Channel> silent = new LinkedHashSet<>(); // the longest silent first
    private final Map<Channel, Unsent> unsent = new HashMap<>();

    Connections(AtomicLong unsentBytes) throws IOException {
        this.unsentBytes = unsentBytes;
        // The JVM has raised its soft limit to the hard one. Half is for workers and a burst.
        String limits = Files.readString(Path.of("/proc/self/limits"));
        long files = Long.parseLong(limits.replaceFirst("(?s).*Max open files +(\\d+).*", "$1"));
        most = Math.min(MOST_CONNECTIONS, files / 2);
    }

    synchronized void opened(Channel channel) {
        open.add(channel);
        if (open.size() > most && !silent.isEmpty()) {
            drop(silent.iterator().next());
        }
    }

    /** Notes whether the server is waiting for this client, as of now. */
    synchronized void setSilent(Channel channel, boolean isSilent) {
        silent.remove(channel);
        if (isSilent && open.contains(channel)) {
            silent.add(channel);
        }
    }

    /** Notes a reply that is slow to leave. One such reply is kept, whatever its size. */
    synchronized void setUnsent(Channel channel, long bytes, double bytesASecond) {
        forgetUnsent(channel);
        if (bytes > 0 && open.contains(channel)) {
            unsent.put(channel, new Unsent(bytes, bytesASecond));
            unsentBytes.addAndGet(bytes);
        }
        while (unsentBytes.get() > MOST_UNSENT && unsent.size() > 1) {
            var bySpeed = Comparator.comparingDouble((Channel each) -> unsent.get(each).bytesASecond);
            drop(unsent.keySet().stream().min(bySpeed).orElseThrow());
        }
    }

    synchronized void closed(Channel channel) {
        open.remove(channel);
        silent.remove(channel);
        forgetUnsent(channel);
    }

    private void drop(Channel channel) {
        closed(channel);
        channel.close();
    }

    private void forgetUnsent(Channel channel) {
        Unsent before = unsent.remove(channel);
        unsentBytes.addAndGet(before == null ? 0 : -before.bytes);
    }
}
