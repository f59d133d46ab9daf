package servekit.front.pools;

import java.util.Map;

/** What the supervisor has decided about a model. supervisor/messages.py explains the fields. */
public final class ScalingCommands {
    public int target;
    public String failure;
    public boolean isChecked;
    public double weight = 1;
    public int threads = 1;
    public String group;
    public Map<String, String> environment = Map.of();
}
