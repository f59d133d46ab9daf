package servekit.front.workers;

import static java.nio.file.StandardOpenOption.CREATE;
import static java.nio.file.StandardOpenOption.READ;
import static java.nio.file.StandardOpenOption.WRITE;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.util.function.IntSupplier;

/** Tells the workers how many cores have no batch, in a file of one byte: see spare_cores.py. */
final class IdleCores {
    private final IntSupplier freeCores;
    private final ByteBuffer count;

    IdleCores(IntSupplier freeCores) throws IOException {
        this.freeCores = freeCores;
        Path path = Path.of(System.getenv("SERVEKIT_IDLE_CORES"));
        try (FileChannel file = FileChannel.open(path, CREATE, READ, WRITE)) {
            count = file.map(FileChannel.MapMode.READ_WRITE, 0, 1);
        }
    }

    void publish() {
        count.put(0, (byte) Math.min(freeCores.getAsInt(), Byte.MAX_VALUE));
    }
}
