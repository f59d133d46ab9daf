package servekit.front.http;

import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import servekit.front.pools.Refusal.Reason;
import servekit.front.torchserve.Stores;

/** The checks of who is asking. Each throws a Refusal. */
final class Access {
    private static final List<String> HOSTS = List.of(System.getProperty("servekit.hosts").split(","));
    private static final String CORS_ORIGIN = ConfigManager.getInstance().getCorsAllowedOrigin();
    // DNS rebinding needs a name, so any address is safe.
    private static final Pattern ADDRESS = Pattern.compile("[\\d.]+|\\[[\\p{XDigit}:.]+]");

    private Access() {}

    /** Takes the token out of the headers, which a handler gets. */
    static void checkToken(HttpHeaders headers, TokenType type) {
        String token = Tokens.parseTokenFromBearerTokenHeader(headers.get(HttpHeaderNames.AUTHORIZATION, ""));
        headers.remove(HttpHeaderNames.AUTHORIZATION);
        if (!Tokens.checkTokenAuthorization(token, type)) {
            throw Reason.BAD_TOKEN.because(
                    "Token Authorization failed. Send the header `Authorization: Bearer TOKEN`,"
                            + " with the token that `servekit token%s` prints.",
                    type == TokenType.MANAGEMENT ? " --management" : "");
        }
    }

    /** With no token, any page in a browser on this machine could call the server. */
    static void checkNotFromAWebPage(HttpHeaders headers, boolean allowsCors) {
        String host = headers.get(HttpHeaderNames.HOST, "localhost").toLowerCase(Locale.ROOT);
        String name = nameIn(host);
        if (!(ADDRESS.matcher(name).matches() || HOSTS.contains(name) || HOSTS.contains("*"))) {
            throw Reason.FORBIDDEN.because(
                    "This server has no token, so it answers only to its own names, and '%s' is not"
                            + " one. Add it to allowed_hosts in config.properties.",
                    name);
        }
        for (String origin : headers.getAll(HttpHeaderNames.ORIGIN)) {
            boolean isOwn = origin.toLowerCase(Locale.ROOT).matches("https?://" + Pattern.quote(host));
            if (!(isOwn || allowsCors && (origin.equals(CORS_ORIGIN) || "*".equals(CORS_ORIGIN)))) {
                throw Reason.FORBIDDEN.because(
                        "This server has no token, so it refuses a page from %s. To let that page ask"
                                + " for predictions, set cors_allowed_origin in config.properties.",
                        origin);
            }
        }
    }

    /** TorchServe takes a registration from the query or from a JSON body. */
    static void checkRegistration(QueryStringDecoder uri, byte[] body) {
        boolean isAdmitted = values("url", uri, body).stream().allMatch(url -> Stores.admit(url, null))
                && values("handler", uri, body).stream().allMatch(handler -> Stores.admitHandler(handler));
        if (!isAdmitted) {
            throw Reason.FORBIDDEN.because(
                    "The server loads code only from its project's stores. Use `servekit deploy`.");
        }
    }

    private static List<String> values(String key, QueryStringDecoder uri, byte[] body) {
        List<String> values = new ArrayList<>(uri.parameters().getOrDefault(key, List.of()));
        try {
            JsonElement fields = JsonParser.parseString(new String(body, StandardCharsets.UTF_8));
            values.add(fields.getAsJsonObject().get(key).getAsString());
        } catch (RuntimeException absent) {
            // TorchServe reads no such field either.
        }
        return values;
    }

    private static String nameIn(String host) {
        return host.replaceFirst("\\.?(:\\d*)?$", "");
    }
}
