package servekit.front.http;

import io.netty.buffer.ByteBuf;
import io.netty.util.internal.PlatformDependent;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicLong;
import servekit.front.pools.Refusal;
import servekit.front.pools.Refusal.Reason;

/** One request's body, gathered within a budget that all connections share. */
final class Upload {
    // A body waits in the heap, and goes to a worker in a direct buffer. The other half of each
    // limit is for the copying.
    private static final long JVM_SHARE =
            Math.min(Runtime.getRuntime().maxMemory(), PlatformDependent.maxDirectMemory()) / 2;
    static final long BUDGET =
            Math.min(JVM_SHARE, Long.getLong("servekit.uploadBytes", JVM_SHARE));
    private static final String SETTING =
            BUDGET < JVM_SHARE
                    ? "its --memory"
                    : "-Xmx and -XX:MaxDirectMemorySize in its config.properties";
    private static final int SMALLEST = 16 << 10;
    private static final int ALWAYS_TAKEN = 256 << 10;
    private static final int COPIES = 3; // at most, as the body grows or its form is split

    private final AtomicLong heldByAll;
    private final long announced; // 0 for a body in chunks
    private final int limit;
    private byte[] bytes = {};
    private int length;
    private long held;
    private boolean isReserved;

    Upload(long announced, int limit, AtomicLong heldByAll) {
        this.heldByAll = heldByAll;
        this.announced = announced;
        this.limit = limit;
        checkSize(announced);
    }

    /**
     * The bytes to reserve before `count` more are added, or 0. A body needs a reservation once,
     * when it or all the uploads together outgrow a batch's allowance.
     */
    long toReserve(int count, long allowance) {
        long size = Math.max(announced, (long) length + count);
        boolean isSmall = COPIES * size <= allowance && heldByAll.get() <= allowance;
        if (isReserved || isSmall || length + count <= ALWAYS_TAKEN) {
            return 0;
        }
        isReserved = true;
        hold(size, size); // so that no more uploads wait than the budget could take
        return COPIES * (announced > 0 ? announced : limit);
    }

    void add(ByteBuf piece) {
        int count = piece.readableBytes();
        checkSize((long) length + count);
        if (length + count > bytes.length) {
            grow(length + count);
        }
        piece.readBytes(bytes, length, count);
        length += count;
    }

    /** Hands the body over. It counts against the budget until `release`. */
    byte[] take() {
        byte[] body = length == bytes.length ? bytes : Arrays.copyOf(bytes, length);
        bytes = null;
        return body;
    }

    void release() {
        heldByAll.addAndGet(-held);
        held = 0;
    }

    /** Room follows what has come, so a client that only announces a body holds nothing. */
    private void grow(int needed) {
        long size = Math.min(Math.max(2L * needed, SMALLEST), announced > 0 ? announced : limit);
        size = isReserved && announced > 0 ? announced : size;
        hold(size, Math.max(announced, needed));
        bytes = Arrays.copyOf(bytes, (int) size);
    }

    /** A body needs spare room of its own size, so large ones are refused before small ones. */
    private void hold(long size, long spare) {
        if (size > held) {
            long more = size - held;
            // A refused body is never counted, or it would fill the room of small ones meanwhile.
            heldByAll.updateAndGet(total -> {
                if (total + more + spare > BUDGET) {
                    throw noRoom();
                }
                return total + more;
            });
            held = size;
        }
    }

    static Refusal noRoom() {
        return Reason.UPLOADS_FULL.because(
                "Uploads fill the %d MiB that the server has for them. Retry, or raise %s.",
                BUDGET >> 20, SETTING);
    }

    private void checkSize(long size) {
        if (size > limit) {
            throw Reason.TOO_LARGE.because(
                    "The request is over the server's limit of %,d bytes. Send less, or raise"
                            + " max_request_size in its config.properties.",
                    limit);
        }
    }
}
