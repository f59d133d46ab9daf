package servekit;

import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandler;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.net.InetSocketAddress;
import java.util.Map;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import servekit.Refusal.Reason;

/** Decides who answers a request: the front, a model, the supervisor or TorchServe. */
final class Routes {
    private static final InetSocketAddress INFERENCE = address(ConnectorType.INFERENCE_CONNECTOR);
    private static final InetSocketAddress MANAGEMENT = address(ConnectorType.MANAGEMENT_CONNECTOR);
    private static final Pattern MODEL_READY =
            Pattern.compile("/v2/models/([^/]+)(?:/versions/([^/]+))?/ready");
    private static final Pattern CANARY =
            Pattern.compile("PUT /servekit/canary/([^/]+)/([^/]+)/(0\\.\\d+)");
    private static final Pattern DOCUMENTS = Pattern.compile("/v2(/.*)?|/ui|/openapi\\.json");
    // Some of TorchServe's handlers wait for workers, which would stall an event loop.
    private static final Executor BLOCKING = Executors.newCachedThreadPool();

    private Routes() {}

    static boolean isInference(ChannelHandlerContext context) {
        return listensOn(INFERENCE, context);
    }

    static void answer(Exchange exchange, byte[] body) {
        QueryStringDecoder uri = decode(exchange);
        boolean isTaken =
                listensOn(MANAGEMENT, exchange.context) && manage(exchange, uri.path())
                        || isInference(exchange.context) && infer(exchange, uri, body);
        if (!isTaken) {
            BLOCKING.execute(() -> passToTorchServe(exchange, body));
        }
    }

    /** Sends a refusal, and counts it if the request names a served model. */
    static void refuse(Exchange exchange, Refusal refusal) {
        Pool pool = refusal.reason == Reason.BAD_TOKEN ? null : namedPool(exchange);
        if (pool != null) {
            exchange.belongsTo(pool);
            pool.figures.refused(refusal.reason);
        }
        refusal.send(exchange.context, exchange.request.uri());
    }

    private static boolean infer(Exchange exchange, QueryStringDecoder uri, byte[] body) {
        HttpMethod method = exchange.request.method();
        boolean isRead = method.equals(HttpMethod.GET) || method.equals(HttpMethod.HEAD);
        if (isRead && answerHealth(exchange, uri.path())) {
            return true;
        }
        boolean isManagementToo = INFERENCE.equals(MANAGEMENT);
        Target target = Target.of(uri);
        if (isManagementToo && target == null && !DOCUMENTS.matcher(uri.path()).matches()) {
            return false; // TorchServe checks the token that the route needs
        }
        if (!(isRead && uri.path().equals("/ui"))) {
            checkToken(exchange, TokenType.INFERENCE);
        }
        if (target != null && !method.equals(HttpMethod.OPTIONS)) {
            return Predictions.submit(exchange, target, uri, body);
        }
        if (target == null && DOCUMENTS.matcher(uri.path()).matches()) {
            Fleet.run(() -> Supervisor.ask(exchange, isRead ? "GET" : method.name(), uri.path()));
            return true;
        }
        return false;
    }

    private static boolean answerHealth(Exchange exchange, String path) {
        Matcher model = MODEL_READY.matcher(path);
        if (model.matches()) {
            Pool pool = Fleet.poolOf(Target.find(model.group(1), model.group(2)));
            boolean isReady = pool != null && pool.canAnswer() && !Fleet.isStopping;
            reply(exchange, isReady ? 200 : 503, Map.of("name", model.group(1), "ready", isReady));
        } else if (path.equals("/v2/health/live")) {
            reply(exchange, 200, Map.of("live", true));
        } else if (path.equals("/v2/health/ready")) {
            boolean isReady = !Fleet.isStopping && Fleet.everyDefault(Pool::canAnswer);
            reply(exchange, isReady ? 200 : 503, Map.of("ready", isReady));
        } else if (path.equals("/ping")) {
            boolean isWell = Fleet.everyDefault(pool -> pool.orders.failure == null);
            reply(exchange, isWell ? 200 : 500, Map.of("status", isWell ? "Healthy" : "Unhealthy"));
        } else {
            return false;
        }
        return true;
    }

    /** The routes that `status`, `deploy` and `stop` use. */
    private static boolean manage(Exchange exchange, String path) {
        String call = exchange.request.method() + " " + path;
        Matcher canary = CANARY.matcher(call);
        if (canary.matches()) {
            checkToken(exchange, TokenType.MANAGEMENT);
            Pool live = canaryPool(canary.group(1), null);
            Pool candidate = canaryPool(canary.group(1), canary.group(2));
            double share = live == candidate ? 0 : Double.parseDouble(canary.group(3));
            Fleet.run(() -> reply(exchange, 200, Canary.set(live, candidate, share)));
            return true;
        }
        if (!call.equals("GET /servekit/state") && !call.equals("PUT /servekit/stopping")) {
            return false;
        }
        checkToken(exchange, TokenType.MANAGEMENT);
        Fleet.isStopping |= path.endsWith("stopping");
        Fleet.run(() -> reply(exchange, 200, Reports.server()));
        return true;
    }

    private static Pool canaryPool(String name, String version) {
        Pool pool = Fleet.poolOf(Target.find(name, version));
        if (pool == null || !pool.isManaged) {
            throw Reason.BAD_REQUEST.because(
                    "TorchServe itself runs the workers of %s, so it can't have a canary.", name);
        }
        return pool;
    }

    private static void checkToken(Exchange exchange, TokenType type) {
        if (!TokenAuthorization.isEnabled()) {
            return;
        }
        String header = exchange.request.headers().get(HttpHeaderNames.AUTHORIZATION, "");
        String token = TokenAuthorization.parseTokenFromBearerTokenHeader(header);
        if (!TokenAuthorization.checkTokenAuthorization(token, type)) {
            throw Reason.BAD_TOKEN.because(
                    "Token Authorization failed. Send the header `Authorization: Bearer TOKEN`,"
                            + " with the token that `servekit token` prints.");
        }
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

    private static Pool namedPool(Exchange exchange) {
        try {
            Target target = isInference(exchange.context) ? Target.of(decode(exchange)) : null;
            boolean isNamed = target != null && target.name() != null;
            return isNamed ? Fleet.poolOf(Target.find(target.name(), target.version())) : null;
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

    private static void reply(Exchange exchange, int status, Object body) {
        Replies.send(exchange.context, Replies.json(status, body));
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
