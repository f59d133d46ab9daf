package servekit.front.http;

import io.netty.buffer.Unpooled;
import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.ChannelConfig;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelOutboundBuffer;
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
import java.util.Deque;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import servekit.front.pools.Clock;
import servekit.front.pools.Refusal;
import servekit.front.pools.Refusal.Reason;
import servekit.front.pools.Reservations.Reservation;

/**
 * One client's HTTP connection, in place of TorchServe's aggregator. It takes one request at a
 * time, so replies leave in the order of their requests.
 */
public class Connection extends ChannelDuplexHandler {
    private static final int SILENCE_SECONDS = Integer.getInteger("servekit.silenceSeconds", 60);
    // A load balancer must be the one to close an idle connection, and Google's waits for 600 s.
    private static final int IDLE_SECONDS = Integer.getInteger("servekit.idleSeconds", 650);
    private static final int LARGEST_READ = 512 << 10;
    private static final byte[] CONTINUE =
            "HTTP/1.1 100 Continue\r\n\r\n".getBytes(StandardCharsets.US_ASCII);

    /**
     * RESERVING reads nothing until the server has memory for the body. DISCARDING reads on after a
     * refusal, since closing would reset a client that is sending.
     */
    private enum State { IDLE, RECEIVING, RESERVING, ANSWERING, SENDING, DISCARDING, CLOSED }

    // Only the connection's own event loop touches these.
    private final Deque<HttpObject> pipelined = new ArrayDeque<>();
    private final Routes routes;
    private final int maxRequestSize;
    private ChannelHandlerContext context;
    private Future<?> watchdog;
    private State state;
    private double since;
    private Exchange exchange;
    private boolean isLast; // the connection ends with this exchange
    private boolean hasBodyLeft;
    private boolean isMalformed; // so the body's end will never be seen
    private long unsent; // at the last look, the bytes that the client had yet to take
    private Reservation reservation; // only the fleet's thread touches this

    public Connection(Routes routes, int maxRequestSize) {
        this.routes = routes;
        this.maxRequestSize = maxRequestSize;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext context) {
        this.context = context;
        ChannelConfig config = context.channel().config();
        config.setRecvByteBufAllocator(new AdaptiveRecvByteBufAllocator(1024, 65536, LARGEST_READ));
        config.setOption(ChannelOption.SO_LINGER, -1); // TorchServe's 0 makes each close a reset
        context.pipeline().replace("http", "http", new HttpServerCodec(4096, 8192, LARGEST_READ));
        context.pipeline().addBefore("http", "framing", new Framing());
        routes.connections.opened(context.channel());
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
        routes.connections.closed(context.channel());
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
        while (isListening() && !pipelined.isEmpty()) {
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
            exchange = routes.begin(context.pipeline().context("handler"), request);
            isLast = !HttpUtil.isKeepAlive(request);
        }
        enter(State.RECEIVING);
        if (piece.decoderResult().isFailure()) {
            isMalformed = true;
            String cause = piece.decoderResult().cause().getMessage();
            throw Reason.BAD_REQUEST.because("The request is not valid HTTP: %s.", cause);
        }
        if (piece instanceof HttpRequest request) {
            routes.admit(exchange);
            long length = HttpUtil.getContentLength(request, 0L);
            exchange.upload = new Upload(length, maxRequestSize, routes.heap.uploadedBytes);
            if (HttpUtil.is100ContinueExpected(request)) {
                // Raw bytes, since the codec would take this for the request's one reply.
                context.pipeline().context("http").writeAndFlush(Unpooled.wrappedBuffer(CONTINUE));
            }
        }
        if (piece instanceof HttpContent content) {
            long bytes = exchange.upload.toReserve(content.content().readableBytes(), routes.workers.reservations.allowance);
            if (bytes > 0) {
                pipelined.addFirst(content.retain());
                reserve(bytes);
                return;
            }
            exchange.upload.add(content.content());
        }
        if (piece instanceof LastHttpContent) {
            enter(State.ANSWERING);
            routes.answer(exchange, exchange.complete());
            releaseReservation(); // from now on, the supervisor measures the body
        }
    }

    private void reserve(long bytes) {
        enter(State.RESERVING);
        exchange.hasReservation = true;
        hasBodyLeft = true; // the piece is taken again
        Consumer<Refusal> resume = refusal -> context.executor().execute(() -> {
            if (state == State.RESERVING) {
                enter(State.RECEIVING);
                if (refusal != null) {
                    refuse(refusal);
                }
                takePieces();
            }
        });
        routes.workers.thread.execute(() -> reservation = routes.workers.reservations.ask(null, bytes, bytes, resume));
    }

    private void releaseReservation() {
        if (exchange != null && exchange.hasReservation) {
            exchange.hasReservation = false;
            routes.workers.thread.execute(() -> routes.workers.reservations.release(reservation));
        }
    }

    private boolean isListening() {
        return state == State.IDLE || state == State.RECEIVING || state == State.DISCARDING;
    }

    private void refuse(Refusal refusal) {
        isLast |= hasBodyLeft;
        enter(hasBodyLeft ? State.DISCARDING : State.ANSWERING);
        routes.refuse(exchange, refusal);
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
        if (unsent > 0) {
            routes.connections.setUnsent(context.channel(), unsent = 0, 0);
        }
        endExchange();
        if (state == State.SENDING && !isLast) {
            enter(State.IDLE);
            takePieces();
        } else if (!hasBodyLeft) {
            context.close();
        }
    }

    private void endExchange() {
        releaseReservation();
        if (exchange != null) {
            exchange.end();
            exchange = null;
        }
    }

    /** Closes a silent connection. The pool bounds the wait for an answer. */
    private void watch() {
        watchReply();
        int limit = switch (state) {
            case IDLE -> IDLE_SECONDS;
            case SENDING -> 2 * SILENCE_SECONDS;
            case RESERVING, ANSWERING -> Integer.MAX_VALUE;
            default -> isMalformed ? 1 : SILENCE_SECONDS;
        };
        if (Clock.SYSTEM.now() - since > limit) {
            context.close();
        }
    }

    /** Reports a reply that has been leaving for two looks or more, and how fast. */
    private void watchReply() {
        ChannelOutboundBuffer buffer = context.channel().unsafe().outboundBuffer();
        long held = buffer == null ? 0 : buffer.totalPendingWriteBytes();
        long left = held == 0 ? 0 : held - buffer.currentProgress();
        if (unsent > 0) {
            routes.connections.setUnsent(context.channel(), held, Math.max(0, unsent - left));
        }
        since = left < unsent ? Clock.SYSTEM.now() : since;
        unsent = left;
    }

    private void enter(State next) {
        if (state != State.CLOSED) {
            state = next;
            since = Clock.SYSTEM.now();
            routes.connections.setSilent(context.channel(), isListening());
        }
    }
}
