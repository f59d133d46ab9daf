package servekit;

import io.netty.channel.ChannelHandlerContext;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import org.pytorch.serve.util.NettyUtils;

/** One HTTP request, from its first line to the end of its reply. */
final class Exchange {
    /** The requests that `stop` waits for: all but the probes and the management calls. */
    static final InFlight ALL = new InFlight();

    final ChannelHandlerContext context; // of TorchServe's handler, which follows the Connection
    final HttpRequest request;
    Upload upload;
    double received = Clock.now(); // once the body is whole, the time of its last byte

    private final boolean isWork;
    private Pool pool;
    private int status;
    private boolean hasEnded;

    Exchange(ChannelHandlerContext context, HttpRequest request) {
        this.context = context;
        this.request = request;
        NettyUtils.requestReceived(context.channel(), request);
        isWork = Routes.isInference(context) && !request.method().equals(HttpMethod.GET);
        if (isWork) {
            ALL.enter();
        }
    }

    /** Notes that the whole body has come, and returns it. */
    byte[] complete() {
        received = Clock.now();
        return upload.take();
    }

    /** Counts this request in a model's figures. */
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
        return pool == null ? null : URLEncoder.encode(pool.model.getVersion(), StandardCharsets.UTF_8);
    }

    /** Called before the reply leaves, so that its client finds it counted and its room free. */
    void replied(int code) {
        if (status == 0) {
            status = code;
            if (upload != null) {
                upload.release();
            }
            if (pool != null) {
                pool.figures.replied(code, Clock.now() - received);
            }
        }
    }

    void end() {
        hasEnded = true;
        replied(Refusal.Reason.DISCONNECTED.status);
        if (pool != null) {
            pool.inFlight.leave();
        }
        if (isWork) {
            ALL.leave();
        }
    }
}
