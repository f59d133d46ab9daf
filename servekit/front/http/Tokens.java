package servekit.front.http;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.List;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import servekit.front.workers.Python;

/**
 * The tokens that `serve` has chosen: see server/config/tokens.py. TorchServe's own check is off,
 * and its gRPC servers call this class in place of theirs, so the methods have TorchServe's names.
 */
public final class Tokens {
    private static final Tokens IN_FORCE = read();

    private List<String> inference;
    private List<String> management;

    public static Boolean isEnabled() {
        return IN_FORCE != null;
    }

    public static String parseTokenFromBearerTokenHeader(String header) {
        return header.regionMatches(true, 0, "Bearer ", 0, 7) ? header.substring(7).strip() : "";
    }

    public static boolean checkTokenAuthorization(String token, TokenType type) {
        byte[] given = token.getBytes(StandardCharsets.UTF_8);
        return (type == TokenType.INFERENCE ? IN_FORCE.inference : IN_FORCE.management)
                .stream()
                .anyMatch(each -> MessageDigest.isEqual(given, each.getBytes(StandardCharsets.UTF_8)));
    }

    private static Tokens read() {
        String file = System.getProperty("servekit.tokenFile");
        try {
            return file == null ? null : Python.JSON.fromJson(Files.readString(Path.of(file)), Tokens.class);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
