package servekit.front.http;

import com.google.gson.JsonObject;
import io.netty.buffer.Unpooled;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpVersion;
import io.prometheus.client.exporter.common.TextFormat;
import java.nio.charset.StandardCharsets;
import org.pytorch.serve.util.NettyUtils;
import servekit.front.pools.Refusal;
import servekit.front.workers.Python;

/** Makes and sends the front's own replies. */
final class Replies {
    private Replies() {}

    static FullHttpResponse of(int status, byte[] body) {
        return new DefaultFullHttpResponse(
                HttpVersion.HTTP_1_1,
                HttpResponseStatus.valueOf(status),
                Unpooled.wrappedBuffer(body));
    }

    static void send(Exchange exchange, int status, Object body) {
        send(exchange, json(status, body));
    }

    static FullHttpResponse metrics(byte[] text) {
        FullHttpResponse reply = of(200, text);
        reply.headers().set(HttpHeaderNames.CONTENT_TYPE, TextFormat.CONTENT_TYPE_004);
        return reply;
    }

    static void refuse(Exchange exchange, Refusal refusal) {
        JsonObject body = new JsonObject();
        body.addProperty("code", refusal.reason.status);
        body.addProperty("type", refusal.reason.type);
        body.addProperty("message", refusal.getMessage());
        String uri = exchange.request.uri();
        if (uri.startsWith("/v1/") || uri.startsWith("/v2")) {
            body.addProperty("error", refusal.getMessage()); // for KServe's and Triton's clients
        }
        FullHttpResponse reply = json(refusal.reason.status, body);
        if (refusal.reason.retryAfter > 0) {
            reply.headers().set(HttpHeaderNames.RETRY_AFTER, refusal.reason.retryAfter);
        }
        send(exchange, reply);
    }

    /** TorchServe adds the request's id and the CORS headers, and counts the reply. */
    static void send(Exchange exchange, FullHttpResponse reply) {
        NettyUtils.sendHttpResponse(exchange.context, reply, true);
    }

    private static FullHttpResponse json(int status, Object body) {
        byte[] text = (Python.JSON.toJson(body) + "\n").getBytes(StandardCharsets.UTF_8);
        FullHttpResponse reply = of(status, text);
        reply.headers().set(HttpHeaderNames.CONTENT_TYPE, "application/json");
        return reply;
    }
}
