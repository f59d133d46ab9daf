package servekit.front.workers;

import com.google.gson.JsonElement;
import java.io.File;
import org.pytorch.serve.wlm.Model;
import servekit.front.metrics.ModelMetrics;
import servekit.front.pools.Pool;

/**
 * One registration of a model. A name and a version can have two, while the older one drains.
 */
public final class ModelVersion {
    public final String id;
    public final Model model;
    public final Pool pool;
    public final ModelMetrics metrics;
    public final boolean isAtStart;
    public final boolean isManaged; // else TorchServe runs its queue and workers
    public final boolean isOurs; // built by servekit
    public JsonElement description; // from a worker, until the supervisor has it
    boolean isIsolated; // a worker has died at work, so no later one shares a process

    public ModelVersion(
            String id,
            Model model,
            Pool pool,
            ModelMetrics metrics,
            boolean isAtStart,
            boolean isManaged) {
        this.id = id;
        this.model = model;
        this.pool = pool;
        this.metrics = metrics;
        this.isAtStart = isAtStart;
        this.isManaged = isManaged;
        isOurs = new File(model.getModelDir(), "servekit.json").isFile();
    }
}
