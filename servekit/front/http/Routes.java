package servekit.front.http;

import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandler;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import servekit.front.metrics.Scrape;
import servekit.front.pools.Refusal;
import servekit.front.pools.Refusal.Reason;
import servekit.front.supervisor.Heap;
import servekit.front.supervisor.Supervisor;
import servekit.front.torchserve.Registry;
import servekit.front.workers.ModelVersion;
import servekit.front.workers.Workers;

/** Decides who answers a request: the front, a model, the process in api/ or TorchServe. */
public final class Routes {
    private static final InetSocketAddress INFERENCE = address(ConnectorType.INFERENCE_CONNECTOR);
    private static final InetSocketAddress MANAGEMENT = address(ConnectorType.MANAGEMENT_CONNECTOR);
    private static final InetSocketAddress METRICS = address(ConnectorType.METRICS_CONNECTOR);
    private static final Pattern DOCUMENTS = Pattern.compile("/v2(/.*)?|/v1/models(/[^/:]*)?|/ui|/openapi\\.json");
    private static final Pattern OPEN_TO_ALL = Pattern.compile("/ui|/ping|/v2/health/(live|ready|serving|started)|/v2/models/[^/]+(/versions/[^/]+)?/ready");

    final Heap heap;
    final Workers workers;
    final Connections connections;

    private final Registry registry;
    private final Operations operations;
    private final Predictions predictions;
    private final Documents documents;
    private final Scrape scrape;

    public Routes(Registry registry, Supervisor supervisor) throws IOException {
        this.registry = registry;
        heap = supervisor.heap;
        workers = registry.workers;
        connections = new Connections(heap.unsentBytes);
        operations = new Operations(registry, supervisor);
        predictions = new Predictions(registry);
        documents = new Documents(registry);
        scrape = new Scrape(registry);
    }

    Exchange begin(ChannelHandlerContext context, HttpRequest request) {
        boolean isWork = listensOn(INFERENCE, context) && !request.method().equals(HttpMethod.GET);
        return new Exchange(context, request, isWork ? operations.work : null);
    }

    /** Checks who is asking, before any of the body is read. */
    void admit(Exchange exchange) {
        QueryStringDecoder uri = decode(exchange);
        HttpHeaders headers = exchange.request.headers();
        boolean isInference = isForInference(exchange, uri);
        if (!isInference && !listensOn(MANAGEMENT, exchange.context)) {
            // Metrics beyond loopback are public, and Prometheus may know the server by any name.
            if (METRICS.getAddress().isLoopbackAddress()) {
                Access.checkNotFromAWebPage(headers, false);
            }
        } else if (!Tokens.isEnabled()) {
            Access.checkNotFromAWebPage(headers, isInference);
        } else if (!(isInference && isOpenToAll(exchange, uri))) {
            Access.checkToken(headers, isInference ? TokenType.INFERENCE : TokenType.MANAGEMENT);
        }
    }

    void answer(Exchange exchange, byte[] body) {
        QueryStringDecoder uri = decode(exchange);
        boolean isTaken;
        if (isForInference(exchange, uri)) {
            isTaken = infer(exchange, uri, body);
        } else if (listensOn(MANAGEMENT, exchange.context)) {
            if (exchange.request.method().equals(HttpMethod.POST)) {
                Access.checkRegistration(uri, body);
            }
            isTaken = operations.manage(exchange, uri.path());
        } else if (isTaken = uri.path().startsWith("/metrics")) {
            registry.blocking.execute(() -> Replies.send(exchange, Replies.metrics(scrape.text(uri.parameters()))));
        }
        if (!isTaken) {
            registry.blocking.execute(() -> passToTorchServe(exchange, body));
        }
    }

    /** Sends a refusal, and counts it if the request names a served model. */
    void refuse(Exchange exchange, Refusal refusal) {
        boolean isStranger = refusal.reason == Reason.BAD_TOKEN || refusal.reason == Reason.FORBIDDEN;
        ModelVersion version = isStranger ? null : namedVersion(exchange);
        if (version != null) {
            exchange.belongsTo(version.pool);
            version.metrics.refused(refusal.reason);
        }
        Replies.refuse(exchange, refusal);
    }

    private boolean infer(Exchange exchange, QueryStringDecoder uri, byte[] body) {
        HttpMethod method = exchange.request.method();
        if (isOpenToAll(exchange, uri) && operations.answerHealth(exchange, uri.path())) {
            return true;
        }
        Target target = Target.of(uri);
        if (target != null && !method.equals(HttpMethod.OPTIONS)) {
            return predictions.submit(exchange, target, uri, body);
        }
        if (target == null && DOCUMENTS.matcher(uri.path()).matches()) {
            documents.answer(exchange, isRead(exchange) ? "GET" : method.name(), uri.path());
            return true;
        }
        return false;
    }

    /** Where both APIs have one address, every route that is not known to infer manages. */
    private static boolean isForInference(Exchange exchange, QueryStringDecoder uri) {
        return listensOn(INFERENCE, exchange.context)
                && (!INFERENCE.equals(MANAGEMENT)
                        || isOpenToAll(exchange, uri)
                        || DOCUMENTS.matcher(uri.path()).matches()
                        || Target.of(uri) != null && !exchange.request.method().equals(HttpMethod.OPTIONS));
    }

    private static boolean isOpenToAll(Exchange exchange, QueryStringDecoder uri) {
        return isRead(exchange) && OPEN_TO_ALL.matcher(uri.path()).matches();
    }

    private static boolean isRead(Exchange exchange) {
        HttpMethod method = exchange.request.method();
        return method.equals(HttpMethod.GET) || method.equals(HttpMethod.HEAD);
    }

    private static void passToTorchServe(Exchange exchange, byte[] body) {
        ChannelHandlerContext context = exchange.context;
        try {
            var handler = (ChannelInboundHandler) context.handler();
            handler.channelRead(context, Forms.whole(exchange.request, body));
        } catch (Exception error) {
            context.pipeline().fireExceptionCaught(error);
        }
    }

    private ModelVersion namedVersion(Exchange exchange) {
        try {
            Target target = listensOn(INFERENCE, exchange.context) ? Target.of(decode(exchange)) : null;
            boolean isNamed = target != null && target.name() != null;
            return isNamed ? registry.find(target.name(), target.version()) : null;
        } catch (Refusal unknown) {
            return null;
        }
    }

    private static QueryStringDecoder decode(Exchange exchange) {
        try {
            QueryStringDecoder uri = new QueryStringDecoder(exchange.request.uri());
            uri.path();
            uri.parameters();
            return uri;
        } catch (IllegalArgumentException error) {
            throw Reason.BAD_REQUEST.because("The URL is malformed: %s", error.getMessage());
        }
    }

    private static boolean listensOn(InetSocketAddress listener, ChannelHandlerContext context) {
        return context.channel().parent().localAddress() instanceof InetSocketAddress bound
                && bound.getPort() == listener.getPort()
                && (bound.getAddress().isAnyLocalAddress() || bound.equals(listener));
    }

    private static InetSocketAddress address(ConnectorType type) {
        return (InetSocketAddress) ConfigManager.getInstance().getListener(type).getSocketAddress();
    }
}
