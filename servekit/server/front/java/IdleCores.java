package servekit;

import static java.nio.file.StandardOpenOption.CREATE;
import static java.nio.file.StandardOpenOption.READ;
import static java.nio.file.StandardOpenOption.WRITE;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;

/** Tells the workers how many cores have no batch, in a file of one byte: see spare_cores.py. */
final class IdleCores {
    private static ByteBuffer count;

    private IdleCores() {}

    static void open() throws IOException {
        Path path = Path.of(System.getenv("SERVEKIT_IDLE_CORES"));
        try (FileChannel file = FileChannel.open(path, CREATE, READ, WRITE)) {
            count = file.map(FileChannel.MapMode.READ_WRITE, 0, 1);
        }
    }

    static void publish() {
        count.put(0, (byte) Math.min(Fleet.scheduler.freeCores(), Byte.MAX_VALUE));
    }
}
