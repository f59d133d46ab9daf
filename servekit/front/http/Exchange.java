package servekit.front.http;

import io.netty.channel.ChannelHandlerContext;
import io.netty.handler.codec.http.HttpRequest;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import org.pytorch.serve.util.NettyUtils;
import servekit.front.pools.Clock;
import servekit.front.pools.InFlight;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal;

/** One HTTP request, from its first line to the end of its reply. */
final class Exchange {
    final ChannelHandlerContext context; // of TorchServe's handler, which follows the Connection
    final HttpRequest request;
    Upload upload;
    boolean hasReservation; // for its upload
    double received = Clock.SYSTEM.now(); // once the body is whole, the time of its last byte

    private final InFlight work; // null for a request that `stop` does not wait for
    private Pool pool;
    private int status;
    private boolean hasEnded;

    Exchange(ChannelHandlerContext context, HttpRequest request, InFlight work) {
        this.work = work;
        this.context = context;
        this.request = request;
        NettyUtils.requestReceived(context.channel(), request);
        if (work != null) {
            work.enter();
        }
    }

    /** Notes that the whole body has come, and returns it. */
    byte[] complete() {
        received = Clock.SYSTEM.now();
        return upload.take();
    }

    /** Counts this request in a model's metrics. */
    void belongsTo(Pool owner) {
        if (pool == null) {
            pool = owner;
            pool.inFlight.enter();
        }
    }

    /** Counts this request for the version that a canary has given it to. */
    void moveTo(Pool other) {
        if (!hasEnded) {
            other.inFlight.enter();
            pool.inFlight.leave();
            pool = other;
        }
    }

    /** Returns the version that answers, or null if the request is for no model. */
    String version() {
        return pool == null ? null : URLEncoder.encode(pool.settings.version(), StandardCharsets.UTF_8);
    }

    /** Called before the reply leaves, so that its client finds it counted and its room free. */
    void replied(int code) {
        if (status == 0) {
            status = code;
            if (upload != null) {
                upload.release();
            }
            if (pool != null) {
                pool.metrics.replied(code, Clock.SYSTEM.now() - received);
            }
        }
    }

    void end() {
        hasEnded = true;
        replied(Refusal.Reason.DISCONNECTED.status);
        if (pool != null) {
            pool.inFlight.leave();
        }
        if (work != null) {
            work.leave();
        }
    }
}
