package servekit.front.torchserve;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.stream.Stream;
import org.pytorch.serve.util.ConfigManager;

/** Where code may come from. TorchServe's allowed_urls does not cover a path on this machine. */
public final class Stores {
    private static final ConfigManager CONFIG = ConfigManager.getInstance();

    private Stores() {}

    /** Whether a registration takes its code from the project. Either argument may be null. */
    public static boolean admit(String url, String handler) {
        if (url == null) {
            return true; // a function of a workflow, which TorchServe itself unpacked
        }
        // TorchServe checks a URL, and looks up any other name in its store unless it is a folder.
        try {
            boolean isOwn = !Files.isDirectory(Path.of(url))
                    || Stream.of(CONFIG.getModelStore(), "model_store", ".servekit/unpacked")
                            .anyMatch(store -> isInside(url, store));
            return isOwn && (handler == null || admitHandler(handler));
        } catch (InvalidPathException malformed) {
            return false;
        }
    }

    /** Whether a handler lies within its archive. */
    public static boolean admitHandler(String handler) {
        return !handler.startsWith("/") && !handler.contains("..");
    }

    private static boolean isInside(String path, String folder) {
        try {
            return Path.of(path).toRealPath().startsWith(Path.of(folder).toRealPath());
        } catch (IOException missing) {
            return false;
        }
    }
}
