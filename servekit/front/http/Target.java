package servekit.front.http;

import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.util.NettyUtils;
import org.pytorch.serve.wlm.ModelManager;

/**
 * The model that a prediction route names.
 *
 * @param version null for the default version
 * @param explain TorchServe's header of that name, or null on the routes that don't set it
 * @param urlPath what follows the version in /predictions/NAME/VERSION/..., or null
 */
record Target(String name, String version, String explain, String urlPath) {
    private static final String NAME = "([^/]+)";
    private static final Pattern PREDICTIONS =
            Pattern.compile("/(predictions|explanations)/" + NAME + "(?:/([^/]+)(?:/(.*?))?)?/*");
    private static final Pattern V1 =
            Pattern.compile("/v1/models/" + NAME + ":(predict|explain)/*");
    private static final Pattern V2 =
            Pattern.compile("/v2/models/" + NAME + "(?:/versions/([^/]+))?/(infer|explain)/*");
    private static final Pattern INVOKE = Pattern.compile("/models/" + NAME + "/invoke/*");
    private static final Pattern LEGACY = Pattern.compile("/" + NAME + "(?:/([^/]+))?/predict/*");
    private static final List<String> RESERVED = List.of("wfpredict", "models");

    /** Returns null for any other route. The name is null if only the form can give it. */
    static Target of(QueryStringDecoder uri) {
        String path = uri.path();
        Matcher found;
        if ((found = PREDICTIONS.matcher(path)).matches()) {
            String rest = found.group(4) == null ? "" : found.group(4);
            return new Target(found.group(2), found.group(3), explains(found.group(1)), rest);
        }
        if ((found = V1.matcher(path)).matches()) {
            return new Target(found.group(1), null, explains(found.group(2)), null);
        }
        if ((found = V2.matcher(path)).matches()) {
            return new Target(found.group(1), found.group(2), explains(found.group(3)), null);
        }
        if ((found = INVOKE.matcher(path)).matches()) {
            return new Target(found.group(1), null, null, null);
        }
        if (path.equals("/invocations")) {
            var atStart = ModelManager.getInstance().getStartupModels();
            String sole = atStart.size() == 1 ? atStart.iterator().next() : null;
            return new Target(NettyUtils.getParameter(uri, "model_name", sole), null, null, null);
        }
        if ((found = LEGACY.matcher(path)).matches() && !RESERVED.contains(found.group(1))) {
            return new Target(found.group(1), found.group(2), null, null);
        }
        return null;
    }

    private static String explains(String verb) {
        return verb.startsWith("expl") ? "True" : "False";
    }
}
