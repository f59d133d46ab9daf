package servekit.front.workers;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import org.pytorch.serve.util.ConfigManager;

/** The front's helper processes. Each ends when its input does, and so with the JVM. */
public final class Python {
    public static final Gson JSON = new GsonBuilder().disableHtmlEscaping().create();

    private Python() {}

    /** `name` is a package of servekit's that has a __main__.py. */
    public static ProcessBuilder helper(String name, Object... arguments) {
        String python = ConfigManager.getInstance().getPythonExecutable();
        ProcessBuilder builder = new ProcessBuilder(python, "-P", "-m", "servekit." + name);
        for (Object argument : arguments) {
            builder.command().add(argument.toString());
        }
        return builder.redirectError(ProcessBuilder.Redirect.INHERIT);
    }
}
