package servekit.front.metrics;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** The CPU time of all the server's processes so far. Reading it scans /proc, which is slow. */
public final class CpuTime {
    private static final double TICKS_A_SECOND = 100;

    private CpuTime() {}

    public static double seconds() {
        ProcessHandle jvm = ProcessHandle.current();
        var processes = Stream.concat(Stream.of(jvm), jvm.descendants());
        return processes.mapToLong(CpuTime::ticks).sum() / TICKS_A_SECOND;
    }

    /** Unlike ProcessHandle's own count, this includes the children that have ended. */
    private static long ticks(ProcessHandle process) {
        try {
            String stat = Files.readString(Path.of("/proc/" + process.pid() + "/stat"));
            String[] fields = stat.substring(stat.lastIndexOf(')') + 2).split(" ");
            return IntStream.range(11, 15).mapToLong(index -> Long.parseLong(fields[index])).sum();
        } catch (IOException ended) {
            return 0;
        }
    }
}
