package servekit;

import io.netty.buffer.Unpooled;
import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.ChannelConfig;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPromise;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpServerCodec;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.util.ReferenceCountUtil;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.Queue;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import servekit.Refusal.Reason;

/**
 * One client's HTTP connection, in place of TorchServe's aggregator. It takes one request at a
 * time, so replies leave in the order of their requests.
 */
public final class Connection extends ChannelDuplexHandler {
    private static final int SILENCE_SECONDS = Integer.getInteger("servekit.silenceSeconds", 60);
    private static final int LARGEST_READ = 512 << 10;
    private static final byte[] CONTINUE =
            "HTTP/1.1 100 Continue\r\n\r\n".getBytes(StandardCharsets.US_ASCII);

    /** DISCARDING reads on after a refusal, since closing would reset a client that is sending. */
    private enum State { IDLE, RECEIVING, ANSWERING, SENDING, DISCARDING, CLOSED }

    // Only the connection's own event loop touches these.
    private final Queue<HttpObject> pipelined = new ArrayDeque<>();
    private final int maxRequestSize;
    private ChannelHandlerContext context;
    private Future<?> watchdog;
    private State state;
    private double since;
    private Exchange exchange;
    private boolean isLast; // the connection ends with this exchange
    private boolean hasBodyLeft;

    public Connection(int maxRequestSize) {
        this.maxRequestSize = maxRequestSize;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext context) {
        this.context = context;
        ChannelConfig config = context.channel().config();
        config.setRecvByteBufAllocator(new AdaptiveRecvByteBufAllocator(1024, 65536, LARGEST_READ));
        config.setOption(ChannelOption.SO_LINGER, -1); // TorchServe's 0 makes each close a reset
        context.pipeline().replace("http", "http", new HttpServerCodec(4096, 8192, LARGEST_READ));
        enter(State.IDLE);
        watchdog = context.executor().scheduleAtFixedRate(this::watch, 1, 1, TimeUnit.SECONDS);
    }

    @Override
    public void channelRead(ChannelHandlerContext context, Object piece) {
        if (piece instanceof HttpObject http && state != State.CLOSED) {
            pipelined.add(http);
            takePieces();
        } else {
            ReferenceCountUtil.release(piece);
        }
    }

    @Override
    public void write(ChannelHandlerContext context, Object piece, ChannelPromise promise) {
        if (piece instanceof HttpResponse reply) {
            if (state == State.IDLE) { // TorchServe's refusal of plain HTTP on a TLS port
                context.write(piece, promise);
                return;
            }
            beginReply(reply);
        }
        // TorchServe closes the connection when an error's promise completes, so it never does.
        ChannelPromise written = context.newPromise();
        if (piece instanceof LastHttpContent) {
            if (state == State.ANSWERING) {
                enter(State.SENDING);
            }
            written.addListener(done -> context.executor().execute(this::endReply));
        }
        context.write(piece, written);
    }

    @Override
    public void channelInactive(ChannelHandlerContext context) {
        enter(State.CLOSED);
        watchdog.cancel(false);
        endExchange();
        pipelined.forEach(ReferenceCountUtil::release);
        pipelined.clear();
        context.fireChannelInactive();
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
        if (cause instanceof IOException) { // a client that left is not worth a traceback
            context.close();
        } else {
            context.fireExceptionCaught(cause);
        }
    }

    private void takePieces() {
        while (state != State.ANSWERING && state != State.SENDING && !pipelined.isEmpty()) {
            HttpObject piece = pipelined.remove();
            try {
                take(piece);
            } catch (Refusal refusal) {
                refuse(refusal);
            } catch (OutOfMemoryError full) {
                refuse(Upload.noRoom());
            } finally {
                ReferenceCountUtil.release(piece);
            }
        }
        context.channel().config().setAutoRead(pipelined.isEmpty());
    }

    private void take(HttpObject piece) {
        hasBodyLeft = !(piece instanceof LastHttpContent) || piece.decoderResult().isFailure();
        if (state == State.DISCARDING) {
            if (!hasBodyLeft && exchange == null) {
                context.close();
            }
            return;
        }
        if (piece instanceof HttpRequest request) {
            exchange = new Exchange(context.pipeline().context("handler"), request);
            isLast = !HttpUtil.isKeepAlive(request);
        }
        enter(State.RECEIVING);
        if (piece.decoderResult().isFailure()) {
            String cause = piece.decoderResult().cause().getMessage();
            throw Reason.BAD_REQUEST.because("The request is not valid HTTP: %s", cause);
        }
        if (piece instanceof HttpRequest request) {
            exchange.upload = new Upload(HttpUtil.getContentLength(request, 0L), maxRequestSize);
            if (HttpUtil.is100ContinueExpected(request)) {
                // Raw bytes, since the codec would take this for the request's one reply.
                context.pipeline().context("http").writeAndFlush(Unpooled.wrappedBuffer(CONTINUE));
            }
        }
        if (piece instanceof HttpContent content) {
            exchange.upload.add(content.content());
        }
        if (piece instanceof LastHttpContent) {
            enter(State.ANSWERING);
            Routes.answer(exchange, exchange.complete());
        }
    }

    private void refuse(Refusal refusal) {
        isLast |= hasBodyLeft;
        enter(hasBodyLeft ? State.DISCARDING : State.ANSWERING);
        Routes.refuse(exchange, refusal);
    }

    private void beginReply(HttpResponse reply) {
        if (exchange != null) {
            exchange.replied(reply.status().code());
            if (exchange.version() != null) {
                reply.headers().set("X-Model-Version", exchange.version());
            }
            boolean isOld = exchange.request.protocolVersion().equals(HttpVersion.HTTP_1_0);
            if (isOld && HttpUtil.isTransferEncodingChunked(reply)) {
                HttpUtil.setTransferEncodingChunked(reply, false);
                isLast = true;
            }
        }
        reply.headers().set(HttpHeaderNames.CONNECTION, isLast ? "close" : "keep-alive");
    }

    private void endReply() {
        endExchange();
        if (state == State.SENDING && !isLast) {
            enter(State.IDLE);
            takePieces();
        } else if (!hasBodyLeft) {
            context.close();
        }
    }

    private void endExchange() {
        if (exchange != null) {
            exchange.end();
            exchange = null;
        }
    }

    /** Closes a silent connection. The pool bounds the wait for an answer. */
    private void watch() {
        // Proxies commonly keep an idle connection for 60 s, and must be the ones to close it.
        boolean isPatient = state == State.IDLE || state == State.SENDING;
        int limit = isPatient ? 2 * SILENCE_SECONDS : SILENCE_SECONDS;
        if (state != State.ANSWERING && Clock.now() - since > limit) {
            context.close();
        }
    }

    private void enter(State next) {
        if (state != State.CLOSED) {
            state = next;
            since = Clock.now();
        }
    }
}
