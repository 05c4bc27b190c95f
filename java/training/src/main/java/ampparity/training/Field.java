package ampparity.training;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonNull;
import com.google.gson.JsonParseException;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import com.google.gson.stream.JsonReader;
import java.io.StringReader;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.stream.IntStream;

/**
 * This is a part of a model's description, of which nothing is believed unchecked. Whatever is of
 * the wrong type throws an {@link IllegalArgumentException} that says where it is.
 */
record Field(JsonElement json, Field parent, Object key) {
  /** Each switch of a graph takes four levels, and their readers recurse. */
  private static final int DEEPEST = 1024;

  private static final int LONGEST_QUOTE = 200;

  static Field parse(String text) {
    JsonReader reader = new JsonReader(new StringReader(text));
    reader.setNestingLimit(DEEPEST);
    try {
      return new Field(JsonParser.parseReader(reader), null, "model");
    } catch (JsonParseException e) {
      throw new IllegalArgumentException(
          "its description is no JSON, or is over " + DEEPEST + " levels deep", e);
    }
  }

  /** A member that is not there counts as null. */
  Field get(String name) {
    require(json.isJsonObject(), "must be an object");
    JsonElement member = json.getAsJsonObject().get(name);
    return new Field(member == null ? JsonNull.INSTANCE : member, this, name);
  }

  boolean isNull() {
    return json.isJsonNull();
  }

  boolean has(String name) {
    return json.isJsonObject() && json.getAsJsonObject().has(name);
  }

  /** Null counts as an empty list. */
  List<Field> items() {
    if (isNull()) {
      return List.of();
    }
    require(json.isJsonArray(), "must be a list");
    JsonArray items = json.getAsJsonArray();
    return IntStream.range(0, items.size())
        .mapToObj(i -> new Field(items.get(i), this, i))
        .toList();
  }

  String text() {
    require(json instanceof JsonPrimitive plain && plain.isString(), "must be a string");
    return json.getAsString();
  }

  boolean truth() {
    require(json instanceof JsonPrimitive plain && plain.isBoolean(), "must be true or false");
    return json.getAsBoolean();
  }

  long integer() {
    require(json instanceof JsonPrimitive plain && plain.isNumber(), "must be an integer");
    try {
      return Long.parseLong(json.getAsString());
    } catch (NumberFormatException e) {
      throw invalid("must be an integer of 64 bits");
    }
  }

  int index(int count) {
    long index = integer();
    if (index < 0 || index >= count) {
      throw invalid("must be at least 0 and below " + count + ", and is " + index);
    }
    return (int) index;
  }

  /** Returns what this string names. */
  <T> T oneOf(Map<String, T> choices) {
    T chosen = choices.get(text());
    if (chosen == null) {
      throw invalid("is " + quoted() + ", which is none of " + new TreeSet<>(choices.keySet()));
    }
    return chosen;
  }

  String quoted() {
    return '"' + shortened(text()) + '"';
  }

  void require(boolean holds, String otherwise) {
    if (!holds) {
      throw invalid(otherwise);
    }
  }

  IllegalArgumentException invalid(String problem) {
    StringBuilder path = new StringBuilder();
    for (Field field = this; field.parent != null; field = field.parent) {
      path.insert(0, field.key instanceof Integer ? "[" + field.key + "]" : "." + field.key);
    }
    return new IllegalArgumentException(shortened("model" + path) + " " + problem);
  }

  static String shortened(String text) {
    return text.length() <= LONGEST_QUOTE ? text : text.substring(0, LONGEST_QUOTE) + "...";
  }
}
